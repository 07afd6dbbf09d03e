from keras_iobox._methods.bisection import find_flip


def test_each_halving_halves_the_interval_around_the_flip():
    assert find_flip(lambda x: x < 5.3, 0, 16, 0) == (0, 16)
    assert find_flip(lambda x: x < 5.3, 0, 16, 5) == (5, 5.5)


def test_a_geometric_search_halves_the_logarithm():
    assert find_flip(lambda x: x < 5.3, 1, 256, 3, geometric=True) == (4, 8)


def test_it_stops_once_the_ends_are_close_enough():
    found = find_flip(lambda x: x < 5.3, 0, 16, 50, close_enough=lambda low, high: high - low <= 2)
    assert found == (4, 6)
