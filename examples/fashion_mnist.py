"""Train a small convolutional net past 90% on Fashion-MNIST, in a minute or two on a CPU.

    sudo apt-get install dataset-fashion-mnist
    python examples/fashion_mnist.py

The data is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
"""

import argparse
import gzip
import math
from pathlib import Path

import numpy as np
import torch
from torch import nn

import gradwood as gw

BATCH_SIZE = 128


def read_split(folder, split):
    def read(kind, header_bytes):
        content = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header_bytes))

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def block(channels_in, channels_out):
    convolution = nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False)
    return convolution, nn.MaxPool2d(2), nn.BatchNorm2d(channels_out), nn.ReLU()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", default="fashion.safetensors")
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"{options.data} is missing. Install dataset-fashion-mnist, or pass --data.")
    images, labels = read_split(options.data, "train")
    test_images, test_labels = read_split(options.data, "t10k")

    def shuffled():
        order = torch.randperm(len(labels))
        return ((images[rows], labels[rows]) for rows in order.split(BATCH_SIZE))

    def test_batches():
        return zip(test_images.split(500), test_labels.split(500), strict=True)

    torch.manual_seed(0)
    head = nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    net = nn.Sequential(*block(1, 16), *block(16, 32), *head).to(memory_format=torch.channels_last)
    optimizer = gw.optim.SGD(net.named_parameters(), lr=0.1, momentum=0.9, nesterov=True)
    updates = options.epochs * math.ceil(len(labels) / BATCH_SIZE)
    one_cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=updates)

    trainer = gw.Trainer(net, optimizer, gw.TrainConfig(max_grad_norm=1.0, log_interval=200))
    trainer.set_loss(nn.CrossEntropyLoss())
    trainer.add_metric(
        "accuracy", lambda out, y: (out.argmax(1) == y).float().mean(), maximize=True
    )
    trainer.add_callback(gw.loop.Schedule(one_cycle, per="step"))
    trainer.add_callback(gw.loop.Progress())
    # The test images are only watched: no choice of epoch or setting is made from them.
    trainer.train(options.epochs, shuffled, net, val_fn=test_batches)
    trainer.save(options.out, "fashion-mnist", "convnet")
    print(f"Test accuracy: {trainer.metrics.metrics['accuracy'][-1]:.2%}")


if __name__ == "__main__":
    main()
