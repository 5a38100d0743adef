"""The dataset card, README.md. Hugging Face's loader reads its shard globs, so they must match the manifest."""

import fnmatch
import json
import re

import yaml

from fpfactory.core.errors import MissingFileError
from fpfactory.dataset.manifest import Manifest
from fpfactory.storage import Store

DATASET_CARD_KEY = "README.md"
_LICENCE_TERMS = {
    "mit": "MIT, as are the code and the bundled models that made it.",
    "other": "not set by fpfactory. It depends on the terms of the prints and models that it was made from.",
}


def _format_inline_code(value: object) -> str:
    """Format a user-supplied `value` as inline code that is safe in a Markdown table cell."""
    return "`" + re.sub(r"[`|\s]", " ", value if isinstance(value, str) else json.dumps(value)) + "`"


def build_shard_globs(shard_count: int) -> list[str]:
    """Return globs that match exactly the first `shard_count` shards: one for each nonzero digit of the count."""
    digits = f"{shard_count:06d}"
    return [
        f"shards/{digits[:digit_index]}[0-{int(digit) - 1}]{'[0-9]' * (5 - digit_index)}.tar"
        for digit_index, digit in enumerate(digits)
        if digit != "0"
    ]


def _render_front_matter(patterns: list[str], **extra_fields: str) -> str:
    config = {"config_name": "default", "data_files": [{"split": "train", "path": patterns}]}
    return f"---\n{yaml.safe_dump(extra_fields | {'configs': [config]}, sort_keys=False)}---\n"


def render_unfinished_card() -> bytes:
    """Return a card whose glob matches no file, so that the loader fails instead of reading a partial dataset."""
    return f"{_render_front_matter(['unfinished'])}\nThis dataset is unfinished: run its job again.\n".encode()


def _render_provenance(manifest: Manifest) -> str:
    if manifest.kind == "real":
        return "These are real people's fingerprints. Handle them as biometric data."
    model_rows = "".join(f"| {_format_inline_code(name)} | `{sha256}` |\n" for name, sha256 in manifest.models.items())
    real_image_count = sum(len(image_set.hashes) for image_set in manifest.lineage.real)
    paragraphs = [
        "![Fingers in rows, impressions in columns](preview.png)",
        f"| Model | SHA-256 |\n|---|---|\n{model_rows}".rstrip(),
        f"These models descend from {real_image_count:,} real images, by the manifest's lineage.",
    ]
    return "\n\n".join(paragraphs + manifest.lineage.notices)


def render_dataset_card(manifest: Manifest) -> bytes:
    """Return the card of a finished dataset. The builder detects edits by comparing with this text."""
    setting_rows = "".join(
        f"| {_format_inline_code(name)} | {_format_inline_code(value)} |\n"
        for name, value in manifest.collect_settings().items()
    )
    return f"""{_render_front_matter(build_shard_globs(len(manifest.shardlist)), license=manifest.license)}
# {manifest.kind.capitalize()} fingerprints

{manifest.identities:,} fingers in {manifest.samples:,} images, {manifest.frame} at {manifest.dpi} dpi.
Made by fpfactory from `recipe.json`, whose hash is `{manifest.recipe_hash}`.

Licence: {_LICENCE_TERMS[manifest.license]}

{_render_provenance(manifest)}

| Setting | Value |
|---|---|
{setting_rows}
## Loading

```python
import webdataset as wds

shards = "shards/{{000000..{len(manifest.shardlist) - 1:06d}}}.tar"
for image, identity in wds.WebDataset(shards, shardshuffle=False).decode("l8").to_tuple("png", "cls"):
    print(identity, image.shape)
```
""".encode()


def is_card_current(store: Store, manifest: Manifest, stored_shard_keys: set[str]) -> bool:
    """Return whether the stored card, possibly edited, matches all shards of `manifest` and no other stored shard."""
    try:
        patterns = re.findall(r"shards/[\d*\[\]-]+\.tar", store.read(DATASET_CARD_KEY).decode(errors="replace"))
    except MissingFileError:
        return False
    published_keys = {shard.url for shard in manifest.shardlist}
    return {
        key for pattern in patterns for key in fnmatch.filter(stored_shard_keys | published_keys, pattern)
    } == published_keys
