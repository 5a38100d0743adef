"""croissant.json: the dataset in MLCommons' metadata format."""

import json
import re

from fpfactory.dataset.manifest import Manifest

CROISSANT_KEY = "croissant.json"
_LICENCES = {
    "mit": "https://spdx.org/licenses/MIT.html",
    "other": "The terms of the prints and models that it was made from.",
}
_CROISSANT_TERMS = (
    "citeAs column extract field fileProperty fileObject fileSet format includes isLiveDataset jsonPath key md5 "
    "parentField path recordSet references regex repeated replace separator source subField transform"
)
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": "http://mlcommons.org/croissant/",
    "rai": "http://mlcommons.org/croissant/RAI/",
    "dct": "http://purl.org/dc/terms/",
    "conformsTo": "dct:conformsTo",
    "data": {"@id": "cr:data", "@type": "@json"},
    "examples": {"@id": "cr:examples", "@type": "@json"},
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    **{term: f"cr:{term}" for term in _CROISSANT_TERMS.split()},
}


def _build_field(name: str, data_type: str, file_property: str, pattern: str | None = None) -> dict:
    source = {"fileSet": {"@id": "images"}, "extract": {"fileProperty": file_property}}
    source |= {"transform": {"regex": pattern}} if pattern else {}
    return {"@type": "cr:Field", "@id": f"samples/{name}", "name": name, "dataType": data_type, "source": source}


def render_croissant(manifest: Manifest) -> bytes:
    """Return the croissant.json of `manifest`."""
    file_objects = [
        {
            "@type": "cr:FileObject",
            "@id": f"shard-{shard.number:06d}",
            "name": shard.url,
            "contentUrl": shard.url,
            "contentSize": f"{shard.filesize} B",
            "encodingFormat": "application/x-tar",
            "sha256": shard.sha256,
        }
        for shard in manifest.shardlist
    ]
    image_file_set = {
        "@type": "cr:FileSet",
        "@id": "images",
        "name": "images",
        "containedIn": [{"@id": file_object["@id"]} for file_object in file_objects],
        "encodingFormat": "image/png",
        "includes": "*[0-9].png",
    }
    fields = [
        _build_field("image", "sc:ImageObject", "content"),
        _build_field("identity", "sc:Integer", "filename", r"^(\d+)_\d+\.png$"),
        _build_field("impression", "sc:Integer", "filename", r"^\d+_(\d+)\.png$"),
    ]
    document = {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.0",
        "name": f"{manifest.kind}-fingerprints-{manifest.recipe_hash[:12]}",
        "description": f"{manifest.identities} {manifest.kind} fingers in {manifest.samples} images.",
        "license": _LICENCES[manifest.license],
        "version": f"{manifest.revision}.0.0",
        "additionalProperty": [
            {
                "@type": "sc:PropertyValue",
                "name": name,
                "value": json.dumps(value) if isinstance(value, dict | list) else value,
            }
            for name, value in manifest.collect_settings().items()
        ],
        "distribution": [*file_objects, image_file_set],
        "recordSet": [{"@type": "cr:RecordSet", "@id": "samples", "name": "samples", "field": fields}],
    }
    return json.dumps(document, indent=1).encode()


def is_croissant_current(content: bytes, manifest: Manifest) -> bool:
    """Return whether the document in `content` lists exactly the shards of `manifest`."""
    return re.findall(rb'"sha256": "(\w+)"', content) == [shard.sha256.encode() for shard in manifest.shardlist]
