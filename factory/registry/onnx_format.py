"""The tensor names and metadata keys of an exported recognizer."""

PIXELS_INPUT = "pixels"
EMBEDDINGS_OUTPUT = "embeddings"
# In the order of the arguments of `pack_keypoints`. A backbone that predicts no statistics omits that output.
KEYPOINT_OUTPUTS = ("positions", "directions", "descriptors", "weights", "statistics")

MODEL_HASH_KEY = "fpfactory_model"
BACKBONE_KEY = "fpfactory_backbone"  # absent from users' networks, and from the exports of releases up to 0.3.0
