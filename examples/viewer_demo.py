"""Make two small datasets for the viewer: drawn scenes with boxes, and episodes of a robot arm.

    python examples/viewer_demo.py demo
    tfrex view demo/scenes
    tfrex view demo/episodes

With `--screenshot docs/images/viewer.png` it also takes the README's screenshot, for which it needs Chromium.
"""

import argparse
import io
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import tfrex

WIDTH, HEIGHT = 480, 360
CLASSES = {"tree": (0.16, 0.36), "house": (0.24, 0.30), "car": (0.24, 0.15), "balloon": (0.12, 0.24)}
WEATHER_COLORS = {"day": ("#bfe3f7", "#9ccb86"), "dusk": ("#f8d2ae", "#a9b57c"), "snow": ("#d3dce6", "#f4f6f8")}
COLORS = ["#e4674f", "#f0b440", "#5b8fd6", "#b57ac9"]


def to_png(image: Image.Image) -> bytes:
    image.save(stream := io.BytesIO(), "png")
    return stream.getvalue()


def draw_object(draw: ImageDraw.ImageDraw, name: str, box: list[float], color: str) -> None:
    def to_pixels(*fractions: float) -> list[float]:
        """Convert (x, y) pairs, given as fractions of `box`, to pixel coordinates."""
        return [
            (box[i % 2] + fraction * (box[i % 2 + 2] - box[i % 2])) * (WIDTH, HEIGHT)[i % 2]
            for i, fraction in enumerate(fractions)
        ]

    if name == "tree":
        draw.rectangle(to_pixels(0.42, 0.7, 0.58, 1), "#7a5a3c")
        draw.polygon(to_pixels(0.5, 0, 1, 0.8, 0, 0.8), "#3f8a5a")
    elif name == "house":
        draw.rectangle(to_pixels(0.1, 0.42, 0.9, 1), "#fbf1dc")
        draw.polygon(to_pixels(0.5, 0, 1, 0.45, 0, 0.45), color)
        draw.rectangle(to_pixels(0.55, 0.62, 0.75, 1), "#7a5a3c")
        draw.rectangle(to_pixels(0.22, 0.6, 0.42, 0.8), "#8fc1e3")
    elif name == "car":
        draw.rounded_rectangle(to_pixels(0.2, 0, 0.75, 0.6), 10, "#d9ecf7", color, 5)
        draw.rounded_rectangle(to_pixels(0, 0.38, 1, 0.82), 8, color)
        for left in (0.13, 0.68):
            draw.ellipse(to_pixels(left, 0.6, left + 0.19, 1), "#30363b")
    else:
        draw.polygon(to_pixels(0.15, 0.55, 0.85, 0.55, 0.5, 0.92), outline="#7a5a3c")
        draw.ellipse(to_pixels(0, 0, 1, 0.68), color)
        draw.rectangle(to_pixels(0.36, 0.86, 0.64, 1), "#7a5a3c")


def generate_scene(rng: np.random.Generator) -> dict[str, object]:
    """Return a record in the Object Detection API's layout."""
    weather = str(rng.choice(list(WEATHER_COLORS), p=[0.55, 0.3, 0.15]))
    image = Image.new("RGB", (WIDTH, HEIGHT), WEATHER_COLORS[weather][0])
    draw = ImageDraw.Draw(image)
    draw.rectangle([0, HEIGHT * rng.uniform(0.5, 0.6), WIDTH, HEIGHT], WEATHER_COLORS[weather][1])
    count = int(rng.integers(2, 4))
    names, boxes = rng.choice(list(CLASSES), count, p=[0.35, 0.25, 0.25, 0.15]).tolist(), []
    for index, name in enumerate(names):
        width, height = np.multiply(CLASSES[name], rng.uniform(0.9, 1.25))
        left = index / count + rng.uniform(0.01, 1 / count - width - 0.01)
        bottom = rng.uniform(0.42, 0.5) if name == "balloon" else rng.uniform(0.7, 0.95)
        boxes.append([left, bottom - height, left + width, bottom])
        draw_object(draw, name, boxes[-1], str(rng.choice(COLORS)))
    bbox = dict(zip(["xmin", "ymin", "xmax", "ymax"], np.array(boxes, np.float32).T, strict=True))
    classes = {"text": names, "label": [list(CLASSES).index(name) + 1 for name in names]}
    return {
        "image": {"encoded": to_png(image), "object": {"bbox": bbox, "class": classes}},
        "exposure": rng.normal() if rng.random() < 0.9 else None,
        "weather": weather,
    }


def generate_episode(rng: np.random.Generator) -> dict[str, object]:
    """Return a record in RLDS's layout: an arm of two joints that reaches for a ball."""
    count = int(rng.integers(30, 60))
    start, goal = rng.uniform([0.7, -1.2], [2.4, 1.2], (2, 2))
    angles = start + (goal - start) * (0.5 - 0.5 * np.cos(np.linspace(0, np.pi, count)))[:, None]
    absolute_angles = angles.cumsum(axis=1)
    joints = np.array([160, 200]) + (70 * np.stack([np.cos(absolute_angles), -np.sin(absolute_angles)], axis=2)).cumsum(
        axis=1
    )
    frames = []
    for elbow, hand in joints.tolist():
        image = Image.new("RGB", (320, 240), "#e9eef2")
        draw = ImageDraw.Draw(image)
        draw.circle(joints[-1, 1].tolist(), 12, COLORS[0])
        draw.line([160, 200, *elbow, *hand], "#46525c", 10, "curve")
        draw.rectangle([130, 195, 190, 240], "#30363b")
        frames.append(to_png(image))
    steps = {
        "observation": {"image": frames, "angles": angles},
        "action": np.diff(angles, axis=0, append=angles[-1:]),
        "reward": -np.linalg.norm(joints[:, 1] - joints[-1, 1], axis=1) / 100,
        "is_first": np.arange(count) == 0,
        "is_last": np.arange(count) == count - 1,
        "language_instruction": ["touch the red ball"] * count,
    }
    return {"steps": steps, "episode_metadata": {"seconds": count / 10}}


def take_screenshot(url: str, width: int, height: int) -> Image.Image:
    with tempfile.TemporaryDirectory() as directory:
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
        flags += " --disable-component-update --disable-sync --hide-scrollbars" + " --no-sandbox" * (os.geteuid() == 0)
        options = [
            f"--user-data-dir={directory}",
            f"--screenshot={directory}/page.png",
            f"--window-size={width},{height}",
        ]
        subprocess.run(["chromium", *flags.split(), *options, url], check=True, capture_output=True)
        return Image.open(f"{directory}/page.png").convert("RGB")


def save_screenshot(source: Path, output_path: Path) -> None:
    """Save a screenshot of the features page, stacked above the top of the gallery page."""
    image = Image.new("RGB", (1280, 934), "#68737b")
    with tfrex.viewer.Viewer(source) as viewer:
        features = take_screenshot(viewer.url + "?q=exp+enc+xmin+text+weather", 1280, 800)
        image.paste(features.crop((0, 0, 1280, 596)))
        image.paste(take_screenshot(viewer.url + "gallery", 1280, 800).crop((0, 0, 1280, 332)), (0, 602))
    image.save(output_path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--scenes", type=int, default=1000)
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--screenshot", type=Path)
    arguments = parser.parse_args()
    rng = np.random.default_rng(3)
    for name, generate_record, count in (
        ("scenes", generate_scene, arguments.scenes),
        ("episodes", generate_episode, arguments.episodes),
    ):
        (arguments.directory / name).mkdir(parents=True, exist_ok=True)
        tfrex.write(
            arguments.directory / name / f"{name}.tfrecord",
            (generate_record(rng) for _ in range(count)),
            overwrite=True,
        )
    if arguments.screenshot:
        save_screenshot(arguments.directory / "scenes", arguments.screenshot)


if __name__ == "__main__":
    main()
