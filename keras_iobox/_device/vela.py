"""What Arm's Vela compiler estimates for a `.tflite` file on an Ethos-U NPU."""

import csv
import importlib.util
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from keras_iobox._device.tflite_file import File
from keras_iobox._files.storage import scratch_folder

_KIB = 1024
_LAST_WORDS = 1000  # Characters of a failure's output.


class Estimates(NamedTuple):
    """Bytes of the memory that holds the weights and of SRAM, and seconds for one example.

    Operations that the NPU leaves to the CPU count with their weights, but as taking no time.
    """

    flash: int
    sram: int
    latency: float
    cpu_operations: int


def check_installed() -> None:
    if importlib.util.find_spec("ethosu") is None:
        raise ImportError(
            'The target "ethos-u" needs Vela. In the clone of keras_iobox, run '
            '`pip install ".[ethos-u]"`.'
        )


def estimate(content: bytes, arguments: Sequence[str]) -> Estimates:
    """Vela runs in a process of its own, since some files crash it."""
    with scratch_folder() as folder:
        (path := folder / "model.tflite").write_bytes(content)
        command = [sys.executable, "-m", "ethosu.vela", str(path), *arguments]
        done = subprocess.run(
            [*command, "--output-dir", str(folder)],
            capture_output=True,
            text=True,
            errors="replace",
        )
        summary = next(folder.glob("*_summary_*.csv"), None)
        if done.returncode or summary is None:
            words = (done.stdout + done.stderr).strip()[-_LAST_WORDS:]
            raise ValueError(f"Vela failed with the arguments {list(arguments)}. It said: {words}")
        row = next(csv.DictReader(summary.read_text().splitlines()))
        cpu_operations, cpu_bytes = _left_to_the_cpu((folder / "model_vela.tflite").read_bytes())
    area = re.sub(r"\W", "_", row["weights_storage_area"].lower())
    return Estimates(
        flash=round(_KIB * float(row[f"{area}_memory_used"])) + cpu_bytes,
        sram=round(_KIB * float(row["sram_memory_used"])),
        latency=float(row["inference_time"]),
        cpu_operations=cpu_operations,
    )


def _left_to_the_cpu(compiled: bytes) -> tuple[int, int]:
    """How many operations are, and the bytes of their constants, which Vela's flash leaves out."""
    file = File(compiled)
    count, buffers = 0, set()
    for graph in file.model.subgraphs:
        for operator in graph.operators or ():
            if file.kind(operator) != "CUSTOM":  # Each part for the NPU is one such operation.
                count += 1
                buffers |= {graph.tensors[index].buffer for index in operator.inputs if index >= 0}
    contents = (file.model.buffers[index].data for index in buffers)
    return count, sum(len(content) for content in contents if content is not None)
