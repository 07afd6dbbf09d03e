import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import BACKEND, KERAS, python

pytestmark = pytest.mark.slow

ENGINES = {
    "tensorflow": [("MirroredStrategy", 1)],
    "jax": [("DataParallel", 1), ("ModelParallel", 1), ("jax workers", 2)],
    "torch": [("DDP", 2)],
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(("engine", "processes"), ENGINES[BACKEND])
def test_every_replica_ends_with_the_same_compressed_weights(engine, processes):
    if engine == "DDP" and KERAS < (3, 16):
        pytest.skip("Keras's `fit` averages gradients over processes from 3.16 on")
    script, port = Path(__file__).with_name("replica.py"), free_port()
    with ThreadPoolExecutor(processes) as pool:
        printed = list(pool.map(lambda rank: python(script, engine, rank, port), range(processes)))
    found = [json.loads(text.split("FOUND")[1].splitlines()[0]) for text in printed]
    checksums = [checksum for own in found for checksum in own["checksums"]]
    assert checksums == checksums[:1] * (1 if engine == "ModelParallel" else 2)
    for own in found:
        assert max(own["distinct"][:2]) <= 4
        assert own["distinct"][2] < 30
        assert own["zeros"] >= 0.5
        assert own["dead"] >= 4
        assert own["losses"][-1] < 0.8 * own["losses"][0]
        assert ("None, 'model'" in own["layout"]) == (engine == "ModelParallel")
