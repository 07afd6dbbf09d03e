"""Running the LiteRT converter, which needs the model on the TensorFlow backend."""

import inspect
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._device import flatbuffer
from keras_iobox._device.layers import HIGHEST_LEVEL, RoundActivations, RoundWeights, step_of
from keras_iobox._device.ranges import inference_graph
from keras_iobox._device.runtimes import Example, quietly
from keras_iobox._files.storage import scratch_folder
from keras_iobox._graph.copying import loadable_configs
from keras_iobox._graph.graph import Graph, Step, Value
from keras_iobox._graph.layers import parts
from keras_iobox._keras_internals.copies import custom_objects, serialized_uncompiled
from keras_iobox._keras_internals.layers import with_mask_of

# A function of this module, and the model that it is to convert.
type Job = tuple[Callable[[keras.Model, Any, list[Example]], bytes], keras.Model]

_LAST_WORDS = 2000  # Characters of a failure's output. The converter prints the whole graph.


def as_trained(aware: keras.Model, structure: Any, examples: list[Example]) -> bytes:
    """The file that has the very ranges and integers of a quantization-aware model.

    The converter takes a step for each channel only on some operations, and derives the steps of
    short kernels anew. So each kernel goes in as its levels, with one step that is a label, and
    `flatbuffer.set_kernel_steps` puts the true steps where it finds that label.
    """
    import tensorflow as tf

    graph, kernel_steps = inference_graph(aware), []
    fake_quant = tf.quantization.fake_quant_with_min_max_vars

    def weighted(layer: RoundWeights, inputs: Any, limits: np.ndarray) -> Any:
        with tf.init_scope():
            levels, steps, bias_levels = map(to_numpy, layer.integers(step_of(limits)))
        kernel_steps.append(steps)
        label = flatbuffer.label(len(kernel_steps) - 1)
        edge = HIGHEST_LEVEL * label
        kernel = fake_quant(levels * label, -edge, edge, narrow_range=True)
        return layer.apply(inputs, kernel, bias_levels * step_of(limits) * label)

    def rounded(layer: RoundActivations, inputs: Any, like: Any = None) -> list[Any]:
        with tf.init_scope():
            limits = to_numpy(layer.current_range(like))
        return [fake_quant(inputs, *limits), limits]

    def fenced(tensor: Any) -> Any:
        """The converter would round the weights of a float layer that reads a rounded tensor.

        An operation with no int8 form stops that, and `flatbuffer.without_fences` takes it out.
        """
        is_float = tensor.dtype == tf.float32
        return with_mask_of(tensor, tf.atan2(tensor, tensor)) if is_float else tensor

    def run(*inputs: Any) -> list[Any]:
        kernel_steps.clear()
        tensors: dict[Value, Any] = dict(zip(graph.inputs, inputs, strict=True))
        for step in graph.steps:
            layer, given = step.operation, [tensors[value] for value in step.inputs]
            with tf.name_scope("layer"):
                if isinstance(layer, RoundWeights):
                    outputs = [weighted(layer, *given)]
                elif isinstance(layer, RoundActivations):
                    outputs = rounded(layer, *given)
                elif _is_clipped_by_rounding(graph, step):
                    outputs = given
                elif getattr(layer, "weights", None):
                    outputs = step.run({value: fenced(tensors[value]) for value in step.inputs})
                else:
                    outputs = step.run(tensors)
            tensors.update(zip(step.outputs, outputs, strict=True))
        return [tensors[value] for value in graph.outputs]

    converted = flatbuffer.without_fences(_converted(run, examples[0]))
    return flatbuffer.set_kernel_steps(converted, kernel_steps)


def _is_clipped_by_rounding(graph: Graph, step: Step) -> bool:
    """A ReLU capped at one does not fuse, and the range of its rounding clips as it would."""
    readers = [type(reader.operation) for reader in graph.consumers[step.outputs[0]]]
    is_capped = type(step.operation) is keras.layers.ReLU and step.operation.max_value == 1
    is_plain = is_capped and not step.operation.negative_slope and not step.operation.threshold
    return is_plain and readers == [RoundActivations] and step.outputs[0] not in graph.outputs


def stock(model: keras.Model, structure: Any, examples: list[Example]) -> bytes:
    """What the converter makes of a float model by itself, calibrated on `examples`."""

    def run(*inputs: Any) -> list[Any]:
        outputs = model(keras.tree.pack_sequence_as(structure, inputs), training=False)
        return keras.tree.flatten(outputs)

    return _converted(run, examples[0], lambda: iter(examples))


def _converted(run: Callable[..., Any], example: Example, calibration: Any = None) -> bytes:
    import tensorflow as tf

    signature = [
        tf.TensorSpec(array.shape, array.dtype, f"input_{index}")
        for index, array in enumerate(example)
    ]
    function = tf.function(run, autograph=False).get_concrete_function(*signature)
    if calibration is not None and any(
        "While" in op.type for op in function.graph.get_operations()
    ):
        raise ValueError(
            "the converter crashes when it calibrates a loop, as a recurrent layer has"
        )
    with quietly():
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = calibration
        try:
            return converter.convert()
        except Exception as error:  # Its class is private, and its message has the whole graph.
            if unknown := set(re.findall(r"'tf\.(\w+)' op is neither", str(error))):
                raise ValueError(
                    f"LiteRT has no form of TensorFlow's {sorted(unknown)} as they are used here. "
                    "Replace the layers that use these, or leave them to the app."
                ) from error
            raise


def convert(jobs: list[Job], structure: Any, examples: list[Example]) -> list[bytes | str]:
    """For each job, a `.tflite` file with float inputs and outputs, or why there is none.

    `structure` is nested as the models' inputs are.
    """
    if keras.backend.backend() == "tensorflow":
        return [_attempt(function, model, structure, examples) for function, model in jobs]
    with scratch_folder() as folder:
        paths = [folder / f"{index}.job" for index in range(len(jobs))]
        pairs = zip(paths, jobs, strict=True)
        unsaved = [_attempt(_save_job, path, job, structure, examples) for path, job in pairs]
        script = f"import sys, {__name__} as converter; converter.convert_saved(sys.argv[1])"
        settings = {"KERAS_BACKEND": "tensorflow", "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            [sys.executable, "-c", script, str(folder)],
            env=os.environ | settings,
            capture_output=True,
            text=True,
            errors="replace",
        )
        crash = f"the converter's process ended with: {done.stderr[-_LAST_WORDS:]}"
        results = (path.with_suffix(".result") for path in paths)
        return [
            pickle.loads(result.read_bytes()) if result.exists() else reason or crash
            for result, reason in zip(results, unsaved, strict=True)
        ]


def _save_job(path: Path, job: Job, structure: Any, examples: list[Example]) -> None:
    """cloudpickle takes along the classes of a script or notebook, with no import."""
    import cloudpickle

    function, model = job
    with loadable_configs(model), serialized_uncompiled(model):
        model.save(path.with_suffix(".keras"))
    # Keras puts wrappers of a layer's methods on the layer, and those would bring it along.
    found = custom_objects(parts(model)).items()
    objects = {name: item for name, item in found if not _is_method(item)}
    with ExitStack() as stack:
        for name in {item.__module__ for item in objects.values()}:
            if _is_users(module := sys.modules.get(name)):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        path.write_bytes(cloudpickle.dumps((function, objects, structure, examples)))


def _is_method(item: Any) -> bool:
    return inspect.ismethod(inspect.unwrap(item, stop=inspect.ismethod))


def _is_users(module: Any) -> bool:
    """Importing such a module again might train a model, or choose another backend."""
    file = getattr(module, "__file__", None)
    if file is None or module.__name__.startswith("keras_iobox"):
        return False
    return not {"site-packages", "dist-packages"}.intersection(Path(file).parts)


def convert_saved(folder: str) -> None:
    """What `convert` runs in a process of its own, on the files that it has just written."""

    def run(path: Path) -> bytes:
        function, objects, structure, examples = pickle.loads(path.read_bytes())
        saved = path.with_suffix(".keras")
        model = keras.saving.load_model(saved, objects, compile=False, safe_mode=False)
        return function(model, structure, examples)

    for path in sorted(Path(folder).glob("*.job")):
        path.with_suffix(".result").write_bytes(pickle.dumps(_attempt(run, path)))


def _attempt[Result](function: Callable[..., Result], *arguments: Any) -> Result | str:
    try:
        return function(*arguments)
    except Exception as error:  # From the user's layers, TensorFlow or the converter.
        return f"{type(error).__name__}: {str(error)[:_LAST_WORDS]}"
