"""A plain print: a finger pressed flat on the sensor."""

from fpfactory.models.capture.capture_types import CaptureType

CAPTURE_TYPE = CaptureType()
