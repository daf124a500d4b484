"""The template environment and template contexts shared by the server, the report and the notebook."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING, NamedTuple

from tfrex.errors import escape_text
from tfrex.formatting import quantities
from tfrex.stats import formatting
from tfrex.viewer import cells, charts, images
from tfrex.viewer.entries import EmbeddedImage, Labels, ViewerRecord, get_class_name
from tfrex.viewer.episodes import find_episode

if TYPE_CHECKING:
    import jinja2

ImageUrlBuilder = Callable[[EmbeddedImage, int, int], str]  # Takes the display width and height.

_MAX_COLUMNS = 40
_MAX_DETAILS = 300
_MAX_IMAGE_FEATURES = 12


class GalleryTile(NamedTuple):
    entry: ViewerRecord
    picture: EmbeddedImage | None
    caption: str


def render(template: str, get_image_url: ImageUrlBuilder, **values: object) -> str:
    return _get_environment().get_template(template).render(get_image_url=get_image_url, **values)


@cache
def read_static_file(name: str) -> str:
    return resources.files("tfrex.viewer").joinpath("static", name).read_text(encoding="utf-8")


def filter_names(names: Iterable[str], query: str) -> list[str]:
    """Return the `names` that contain any word of `query`, ignoring case."""
    words = query.casefold().split() or [""]
    return [name for name in names if any(word in name.casefold() for word in words)]


def build_table(entries: list[ViewerRecord], query: str = "") -> dict[str, object]:
    """Return a record table's context: image features first, then the _MAX_COLUMNS most frequent features."""
    counts = Counter(name for entry in entries for name in filter_names(entry.row, query))
    image_features = [name for name in _find_image_features(entries) if name in counts]
    others = sorted(name for name, _ in counts.most_common(_MAX_COLUMNS) if name not in image_features)
    columns = image_features + others
    return {"entries": entries, "columns": columns, "hidden": len(counts) - len(columns)}


def build_gallery(entries: list[ViewerRecord], labels: Labels, feature: str | None = None) -> dict[str, object]:
    names = _find_image_features(entries)
    if feature is None and names:
        feature = "image/encoded" if "image/encoded" in names else names[0]
    tiles = (
        []
        if feature is None
        else [GalleryTile(e, e.get_image(feature), cells.build_caption(e, labels)) for e in entries]
    )
    return {"tiles": tiles, "feature": feature, "choices": names}


def build_record_view(
    entry: ViewerRecord, labels: Labels, query: str = "", step: int = 0, max_steps: int = 1000
) -> dict[str, object]:
    names = filter_names(entry.row, query)
    episode = find_episode(entry, names, labels, step, max_steps)
    step_names = {series.name for series in episode.series} if episode else set()
    names = [name for name in names if name not in step_names]
    details = [cells.build_detail(entry, name, labels) for name in names[:_MAX_DETAILS]]
    return {"entry": entry, "episode": episode, "details": details, "hidden": len(names) - len(details)}


def _find_image_features(entries: list[ViewerRecord]) -> list[str]:
    """Return the names of the features whose first non-empty bytes value is an image."""
    is_image: dict[str, bool] = {}
    for entry in entries:
        for name in entry.row:
            if name not in is_image and (strings := entry.get_strings(name)) and strings[0]:
                is_image[name] = entry.get_image(name) is not None
    return sorted(name for name, is_picture in is_image.items() if is_picture)[:_MAX_IMAGE_FEATURES]


@cache
def _get_environment() -> "jinja2.Environment":
    import jinja2
    from rich.cells import cell_len

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tfrex.viewer"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "name": lambda name: escape_text(name[:300]) + "..." * (len(name) > 300),
        "printable": escape_text,
        "number": formatting.format_number,
        "share": formatting.format_share,
        "size": quantities.format_size,
        "of": quantities.format_count,
        "columns": cell_len,
    }
    helpers = [
        charts.build_bars,
        cells.build_short_cell,
        get_class_name,
        images.find_boxes,
        images.fit_size,
        formatting.describe_type,
    ]
    helpers += [formatting.format_top_count, formatting.format_top_value, formatting.get_informative_values]
    environment.globals |= {helper.__name__: helper for helper in helpers}
    return environment
