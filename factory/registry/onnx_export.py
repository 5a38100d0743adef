"""Export of a recognizer to an ONNX file."""

import logging
import warnings
from typing import Annotated

from fpfactory.config.recipes import ConfigModel, FlagOptions
from fpfactory.core.errors import FactoryError, import_extra
from fpfactory.registry.catalog import open_model
from fpfactory.registry.onnx_format import BACKBONE_KEY, MODEL_HASH_KEY, PIXELS_INPUT
from fpfactory.runtime.progress import FileOutputResult
from fpfactory.storage import open_output_file
from fpfactory.storage.outputs import OutputFiles


class ExportRecipe(ConfigModel):
    model: str
    """A recognizer's bundled name or URI."""
    out: Annotated[str, FlagOptions("FILE")]
    """The .onnx file to write, at a local path or an s3:// URI."""


def export_onnx(recipe: ExportRecipe) -> FileOutputResult:
    """Write a recognizer as an ONNX graph.

    The input `pixels` is uint8 [batch, height, width] at 500 dpi. The output `embeddings` has rows of unit length.
    A recognizer with descriptors also outputs its keypoints. The metadata holds the backbone and the thresholds.

    Args:
        recipe: The model and the output file.

    Returns:
        The location of the file.

    Raises:
        FactoryError: The model or the file name is invalid, the [onnx] extra is missing, or the output is a file that
            this command did not write.
    """
    if not recipe.out.lower().endswith(".onnx"):
        raise FactoryError(f"{recipe.out} does not end in .onnx: give the name of the file to write")
    model = open_model(recipe.model, "recognizer")
    output_store, file_name = open_output_file(recipe.out)
    import_extra("onnxscript", "onnx")
    import torch

    from fpfactory.registry.recognizer_graph import RecognizerGraph

    network = model.load_network().to(memory_format=torch.contiguous_format)
    graph = RecognizerGraph(network).eval()
    example_pixels = torch.zeros(2, 384, 360, dtype=torch.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph,
            (example_pixels,),
            input_names=[PIXELS_INPUT],
            output_names=list(graph(example_pixels[:1, :64, :64])),
            dynamic_shapes=({0: "batch", 1: "height", 2: "width"},),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    metrics = {name: repr(value) for name, value in model.card.metrics.items()}  # these include the thresholds
    program.model.metadata_props.update(metrics | {MODEL_HASH_KEY: model.hash, BACKBONE_KEY: network.backbone_name})
    OutputFiles(output_store).write({file_name: program.model_proto.SerializeToString()})
    return FileOutputResult(recipe.out)
