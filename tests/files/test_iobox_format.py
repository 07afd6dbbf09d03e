import json
import re
import struct
import zlib
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import assert_same_weights, fit, mlp, once, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._files import bitstream, iobox_format, python_coder, tensors
from keras_iobox._files.bitstream import Reader, Writer
from keras_iobox._files.compact import file_size

GOLDEN = Path(__file__).with_name("version1.iobox")


@pytest.fixture(params=["installed coder", "Python coder"])
def either_coder(request, monkeypatch):
    if request.param == "Python coder":
        monkeypatch.setattr(bitstream, "Encoder", python_coder.Encoder)
        monkeypatch.setattr(bitstream, "Decoder", python_coder.Decoder)


def coded(tensor, adaptive=True):
    """Its bytes, having checked that it comes back bit for bit."""
    tensors.write(writer := Writer(adaptive), tensor)
    words, raw = writer.words(), b"".join(writer.raw_parts)
    reader = Reader(memoryview(words), memoryview(raw))
    back = tensors.read(reader, tensor.dtype, tensor.shape, iobox_format.VERSION)
    assert (back.dtype, back.shape) == (tensor.dtype, tensor.shape)
    assert back.tobytes() == tensor.tobytes()
    return len(words) + len(raw)


def round_trip(model, folder, suffix=".iobox"):
    iobox.save_compact(model, path := folder / f"m{suffix}")
    loaded = iobox.load_compact(path)
    assert_same_weights(loaded.get_weights(), model.get_weights())
    return loaded


@once
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i4", "i8", "b1", "c16"])
def test_any_tensor_comes_back_bit_for_bit(dtype):
    rng = np.random.default_rng(0)
    odd = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-42, 3e38]
    for shape in [(), (0, 3), (1,), (50,), (1, 1, 9), (40, 30), (3, 3, 20, 100)]:
        noise = rng.normal(size=shape) * 9
        for values in (
            noise,
            noise * (rng.random(shape) < 0.1) + 0.0,
            np.rint(noise) * 0.375 + 0.0,
            np.rint(noise) * 0.1,
            (np.rint(noise / 9).T * 2.0 ** rng.integers(6, size=shape[:1])).T + 0.0,
            np.rint(noise / 9) * 2.0 ** rng.integers(4, size=shape[-1:]) + 0.0,
            np.rint(noise / 5) * rng.random(shape[-1:]),
            np.full(shape, 3.0),
            np.zeros(shape),
            rng.choice(odd, shape),
        ):
            with np.errstate(all="ignore"):
                coded(np.asarray(values).astype(dtype), adaptive=bool(rng.integers(2)))


@once
@pytest.mark.parametrize("adaptive", [True, False])
@pytest.mark.parametrize(("clusters", "zeros"), [(2, 0), (16, 0), (256, 0), (8, 0.9), (4, 0.97)])
def test_a_clustered_tensor_costs_its_entropy(clusters, zeros, adaptive):
    rng = np.random.default_rng(0)
    groups = (
        rng.binomial(clusters - 1, 0.4, 10_000) if clusters < 99 else rng.integers(256, size=10_000)
    )
    values = rng.normal(size=clusters).astype("f4")[groups] * (rng.random(10_000) >= zeros) + 0
    counts = np.unique(values, return_counts=True)[1]
    entropy = -(counts * np.log2(counts / 10_000)).sum() / 8
    codebook = 4 * len(counts) + 12
    assert entropy * 0.98 < coded(values.reshape(100, 100), adaptive) <= 1.02 * entropy + codebook


@once
def test_dead_rows_and_per_channel_tables_cost_next_to_nothing():
    rng = np.random.default_rng(0)
    levels = rng.choice(np.float32([-1, 1, 2, 3]), (400, 100))
    assert coded(levels * (rng.random((400, 1)) < 0.1) + 0) < 0.2 * coded(levels)
    assert coded(levels * rng.random(100, "f4")) < 400 * 100 * 2 / 8 + 4 * 4 * 100 + 100


@once
@pytest.mark.parametrize("adaptive", [True, False])
@pytest.mark.parametrize("shape", [(600, 400), (3, 200, 400), (600, 8, 50)])
def test_rows_and_columns_with_wider_steps_cost_only_their_own_levels(shape, adaptive):
    rng = np.random.default_rng(0)
    levels = rng.integers(-2, 2, (600, 400)).astype("f4")
    levels[::50] = 0
    steps = 0.375 * 2 ** (rng.integers(4, size=(600, 1)) + rng.integers(2, size=400)).astype("f4")
    # Two bits for each weight, and for each row's and column's step.
    size = coded((levels * steps + 0).reshape(shape), adaptive)
    assert size < (levels.size + 1000) * 2 / 8 + 200


@once
def test_a_far_outlier_does_not_cost_a_tensor_its_blocks():
    rng = np.random.default_rng(0)
    levels = rng.integers(-2, 2, (300, 400)) << rng.integers(4, size=400)
    levels[0, 0] = 2000
    assert coded(levels.astype("f4"), adaptive=False) < 1.1 * levels.size * 2 / 8


@once
@pytest.mark.parametrize(
    ("layout", "most_bits"), [("plain", 27), ("bfloat16", 11), ("sparse", 3.3), ("grid", 10.3)]
)
def test_each_layout_saves_what_it_should(layout, most_bits):
    """Without its layout, each would take at least a tenth more bits a weight."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(50, 40)).astype("f4")
    tensor = {
        "plain": noise,
        "bfloat16": (noise.view("u4") & 0xFFFF0000).view("f4"),
        "sparse": noise * (rng.random(noise.shape) < 0.1) + 0,
        "grid": rng.integers(-500, 500, noise.shape).astype("f4") / 64,
    }[layout]
    assert 8 * coded(tensor) / tensor.size < most_bits


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "bfloat16", "int8"])
@pytest.mark.parametrize("suffix", [".iobox", ".keras"])
def test_a_model_comes_back_whole(policy, suffix, tmp_path):
    keras.config.set_dtype_policy("float32" if policy == "int8" else policy)
    tokens = keras.Input((5,), dtype="int32")
    shared, x = layers.Dense(8), layers.Embedding(30, 8)(tokens)
    x = layers.BatchNormalization()(shared(shared(x)))
    model = keras.Model(tokens, keras.Sequential([layers.Flatten(), layers.Dense(2)])(x))
    for weight in model.weights:  # A weight that was not loaded must not look right.
        weight.assign(np.random.uniform(0.5, 1, weight.shape))
    if policy == "int8":
        model.quantize("int8")
    x = np.arange(20).reshape(4, 5)
    assert np.array_equal(predict(round_trip(model, tmp_path, suffix), x), predict(model, x))


@once
@pytest.mark.parametrize("suffix", [".iobox", ".keras"])
def test_a_vocabulary_comes_back(suffix, tmp_path):
    (words := layers.TextVectorization(output_mode="multi_hot")).adapt(["naïve cat", "dog"])
    model = keras.Sequential([keras.Input((), dtype="string"), words, layers.Dense(2)])
    loaded = round_trip(model, tmp_path, suffix)
    assert loaded.layers[0].get_vocabulary() == words.get_vocabulary()
    assert "naïve" in words.get_vocabulary()


@pytest.mark.parametrize("suffix", [".iobox", ".keras"])
def test_safe_mode_and_custom_objects_behave_as_in_keras(suffix, tmp_path):
    class Own(layers.Dense):
        pass

    path = tmp_path / f"m{suffix}"
    iobox.save_compact(keras.Sequential([keras.Input((2,)), Own(2)]), path)
    with pytest.raises(TypeError, match="Own"):
        iobox.load_compact(path)
    assert type(iobox.load_compact(path, {"Own": Own}).layers[0]) is Own
    iobox.save_compact(keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x: x * 2)]), path)
    with pytest.raises(ValueError, match="safe_mode"):
        iobox.load_compact(path)
    assert predict(iobox.load_compact(path, safe_mode=False), np.ones((1, 2), "f4")).sum() == 4


def test_a_file_of_version_1_opens_whole(either_coder):
    """It holds each layout and each way of coding, and was written on PyTorch."""
    model = iobox.load_compact(GOLDEN)
    assert [layer.name for layer in model.layers] == ["grid", "table", "columns", "sparse", "plain"]
    assert zlib.crc32(b"".join(weight.tobytes() for weight in model.get_weights())) == 0xCEA33B88


def test_a_file_of_version_2_opens_whole(either_coder):
    """It holds the layout for rows with their own steps."""
    (table,) = iobox.load_compact(GOLDEN.with_name("version2.iobox")).get_weights()
    assert zlib.crc32(table.tobytes()) == 0xF3211395


def test_a_file_of_version_3_opens_whole(either_coder):
    """It holds the layout of blocks."""
    (kernel,) = iobox.load_compact(GOLDEN.with_name("version3.iobox")).get_weights()
    assert zlib.crc32(kernel.tobytes()) == 0x9AAC4E1F


@once
def test_the_python_coder_writes_the_words_of_version_1(monkeypatch):
    encoder = python_coder.Encoder()

    class Echo(python_coder.Decoder):
        """Writes all that it reads."""

        def uniform(self, size, count):
            encoder.uniform(symbols := super().uniform(size, count), count)
            return symbols

        def categorical(self, size, shares):
            encoder.categorical(symbols := super().categorical(size, shares), shares)
            return symbols

        def conditional(self, shares, contexts):
            encoder.conditional(symbols := super().conditional(shares, contexts), shares, contexts)
            return symbols

    monkeypatch.setattr(bitstream, "Decoder", Echo)
    iobox.load_compact(GOLDEN)
    counts_and_words = parts(GOLDEN.read_bytes())[0]
    assert encoder.words().astype("<u4").tobytes() == counts_and_words[8:]


def signed(body):
    return b"IOBX\x01" + struct.pack("<I", zlib.crc32(body)) + body


def parts(content):
    """The counts and words, the manifest, and the raw bytes."""
    start = 17 + 4 * struct.unpack_from("<I", content, 13)[0]
    inflater = zlib.decompressobj(-15, zdict=iobox_format._DICTIONARY.read_bytes())
    manifest = json.loads(inflater.decompress(content[start:]))
    return content[9:start], manifest, inflater.unused_data


def with_manifest(content, edit):
    words, manifest, raw = parts(content)
    edit(*manifest)
    deflater = zlib.compressobj(wbits=-15, zdict=iobox_format._DICTIONARY.read_bytes())
    text = deflater.compress(json.dumps(manifest).encode()) + deflater.flush()
    return signed(words + text + raw)


def load(content, folder, **options):
    (path := folder / "m.iobox").write_bytes(content)
    return iobox.load_compact(path, **options)


@once
def test_seeded_damage_is_always_refused(tmp_path):
    content, rng = GOLDEN.read_bytes(), np.random.default_rng(0)
    for position in [*range(20), *rng.integers(len(content), size=100)]:
        flipped = bytearray(content)
        flipped[position] ^= 1 << rng.integers(8)
        for damaged in (bytes(flipped), content[:position], content + content[position:]):
            with pytest.raises(ValueError, match=r"damaged|not an \.iobox file"):
                load(damaged, tmp_path)
    with pytest.raises(ValueError, match=r"version 4.*upgrade"):
        load(content[:4] + b"\x04" + content[5:], tmp_path)


@once
def test_damage_behind_a_right_checksum_is_refused_too(either_coder, tmp_path):
    content, rng = GOLDEN.read_bytes(), np.random.default_rng(1)
    words = 4 * struct.unpack_from("<I", content, 13)[0]
    for position in [*range(40), *rng.integers(words - 8, size=60)]:
        body = bytearray(content[9:])
        body[position] ^= rng.integers(1, 256)
        with pytest.raises(ValueError, match="damaged"):
            load(signed(bytes(body)), tmp_path)
    with pytest.raises(ValueError, match="outside the model"):
        load(with_manifest(content, lambda _, __, assets: assets.update({"../x": ""})), tmp_path)


def add_layer_that_reads_its_weights_in_build(config, entries, assets):
    built = {"build_config": {"input_shape": [None, 10**12]}}
    layer = keras.layers.serialize(layers.Normalization()) | built
    config["config"]["layers"].insert(1, layer)


@pytest.mark.parametrize(
    "edit",
    [
        lambda config, entries, _: entries[0][2].append(10**12),
        lambda config, entries, _: config["config"]["layers"][1]["config"].update(units=10**12),
        lambda config, entries, assets: assets.update(vocabulary=" " * 2**21),
        add_layer_that_reads_its_weights_in_build,
    ],
)
def test_a_huge_declared_size_is_refused_before_it_is_allocated(edit, tmp_path):
    with pytest.raises(ValueError, match=r"declares.*size_limit=1,000,000"):
        load(with_manifest(GOLDEN.read_bytes(), edit), tmp_path, size_limit=10**6)
    assert layers.Dense(10**3).build((None, 10**3)) is None  # The limit ended with the call.


def test_the_same_model_gives_the_same_small_file(tmp_path):
    fit(model := mlp(), iobox.ClusterAfter(4))
    loaded = round_trip(model, tmp_path)
    iobox.save_compact(round_trip(loaded, tmp_path), tmp_path / "again.iobox")
    assert (tmp_path / "m.iobox").read_bytes() == (tmp_path / "again.iobox").read_bytes()
    assert (tmp_path / "m.iobox").stat().st_size < 720 * 2 / 8 + 43 * 4 + 350


@once
def test_the_address_of_a_shared_object_stays_out_of_the_file(tmp_path):
    shared = keras.DTypePolicy("float32")
    stack = [layers.Dense(2, dtype=shared) for _ in range(3)]
    round_trip(keras.Sequential([keras.Input((2,)), *stack]), tmp_path)
    manifest = json.dumps(parts((tmp_path / "m.iobox").read_bytes())[1])
    numbers = re.findall(r'"shared_object_id": (\d+)', manifest)
    assert 1 <= max(map(int, numbers)) <= len(numbers)


@once
def test_a_small_model_gets_the_adaptive_coding():
    model = keras.Sequential([keras.Input((400,)), layers.Dense(100)])
    rng = np.random.default_rng(0)
    kernel = rng.choice(np.float32([-1, 1, 2, 3]), (400, 100)) * (rng.random((400, 1)) < 0.1) + 0
    model.layers[0].kernel.assign(kernel)
    assert file_size(model, ".iobox") < 0.6 * coded(kernel, adaptive=False)
