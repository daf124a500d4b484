"""Trains and evaluates a small network with the ImageNet recipes, on the output of `tfrex convert photos/ DEST`."""

import argparse

import torch
from torch import nn

import tfrex
from tfrex import image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", help="TFRecord files with the features image and label")
parser.add_argument("validation", help="the same, with the same classes")
parser.add_argument("--epochs", type=int, default=90)
parser.add_argument("--batch-size", type=int, default=256)
arguments = parser.parse_args()

schema = {"image": tfrex.Field("uint8", (None, None, 3), encoding="image"), "label": "int64"}
to_model_input = [image.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), image.ToChannelsFirst()]
device = "cuda" if torch.cuda.is_available() else "cpu"
train_loader = tfrex.torch.Loader(
    tfrex.open(arguments.train, schema),
    arguments.batch_size,
    image_transforms={"image": [image.RandomResizedCrop(224), image.RandomHorizontalFlip(), *to_model_input]},
    device=device,
)
validation_loader = tfrex.torch.Loader(
    tfrex.open(arguments.validation, schema),
    arguments.batch_size,
    shuffle=False,
    image_transforms={"image": [image.Resize(256), image.CenterCrop(224), *to_model_input]},
    device=device,
)

torch.manual_seed(0)
class_count = 1 + max(batch["label"].max() for batch in tfrex.open(arguments.train, {"label": "int64"}).batches(4096))
model = nn.Sequential(  # A stand-in for a model such as torchvision.models.resnet50().
    nn.Conv2d(3, 16, 8, stride=8),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, stride=2),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(32, class_count),
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for epoch in range(arguments.epochs):
    model.train()
    for batch in train_loader:
        loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        correct_count = sum((model(batch["image"]).argmax(1) == batch["label"]).sum() for batch in validation_loader)
    print(f"epoch {epoch}: accuracy {correct_count / len(validation_loader.dataset):.3f}")
