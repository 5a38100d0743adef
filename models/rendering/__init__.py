"""From appearance parameters and warped master prints to pixels and ground truth."""
