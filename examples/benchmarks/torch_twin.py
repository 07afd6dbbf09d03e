"""A Keras network from `networks.py` as a native PyTorch module, with the same weights."""

import keras
import numpy as np
import torch
from torch import nn


class Twin(nn.Module):
    def __init__(self, model):
        super().__init__()
        layers = model.layers[1:]
        place = {id(layer.output): index for index, layer in enumerate(model.layers)}
        self.sources = [[place[id(t)] for t in keras.tree.flatten(one.input)] for one in layers]
        self.parts = nn.ModuleList(_module(layer) for layer in layers)
        self.eval()
        with torch.no_grad():
            for tensor, variable, positions in self._pairs(model):
                tensor.copy_(torch.from_numpy(variable.numpy().ravel()[positions]))

    def _pairs(self, model):
        """Each tensor, its Keras variable, and where in that variable each of its entries is."""
        flattened = None
        for layer, part in zip(model.layers[1:], self.parts, strict=True):
            tensors = [t for t in part.state_dict().values() if t.ndim]
            for tensor, variable in zip(tensors, layer.weights, strict=True):
                positions = np.arange(tensor.numel()).reshape(variable.shape)
                if tensor.ndim == 2 and flattened:
                    positions = positions.reshape(*flattened, -1)
                order = (3, 2, 0, 1) if positions.ndim == 4 else None
                yield tensor, variable, positions.transpose(order).reshape(tensor.shape)
            flattened = layer.input.shape[1:] if isinstance(layer, keras.layers.Flatten) else None

    def copy_to(self, model):
        for tensor, variable, positions in self._pairs(model):
            values = np.empty(tensor.numel(), "float32")
            values[positions] = tensor.numpy()
            variable.assign(values.reshape(variable.shape))

    def forward(self, images):
        tensors = [images.permute(0, 3, 1, 2)]
        for part, sources in zip(self.parts, self.sources, strict=True):
            first, *others = (tensors[index] for index in sources)
            tensors.append(part(first + others[0] if others else first))
        return tensors[-1]


def _module(layer):
    match type(layer).__name__:
        case "Conv2D":
            size, _, inputs, outputs = layer.kernel.shape
            return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        case "BatchNormalization":
            return nn.BatchNorm2d(layer.gamma.shape[0], layer.epsilon)
        case "Dense":
            return nn.Linear(*layer.kernel.shape)
        case "GlobalAveragePooling2D":
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case name:
            simple = {"ReLU": nn.ReLU(), "MaxPooling2D": nn.MaxPool2d(2), "Flatten": nn.Flatten()}
            return {**simple, "Add": nn.Identity()}[name]


def train(twin, data, epochs, rate, seed):
    """Adam with cosine decay, batch 128."""
    torch.manual_seed(seed)
    x, y = torch.from_numpy(data[0]), torch.from_numpy(data[1]).long()
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(128)]
    optimizer = torch.optim.Adam(twin.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    twin.train()
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
    return twin.eval()


def accuracy(twin, data):
    with torch.no_grad():
        scores = torch.cat([twin.eval()(part) for part in torch.from_numpy(data[0]).split(100)])
    return 100 * np.mean(scores.argmax(dim=1).numpy() == data[1])
