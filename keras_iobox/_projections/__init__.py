"""The restrictions that compression puts on a kernel, and the record of them."""
