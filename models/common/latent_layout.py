"""The (start, stop) range of latent coordinates that each rendering stage consumes."""

# z_id
RIDGE_FLOW_RANGE = (0, 96)
MASTER_SKIN_RANGE = (96, 254)
SKIN_DETAIL_RANGE = (254, 256)

# z_app
PLACEMENT_RANGE = (0, 67)
POSE_PERTURBATION_RANGE = (67, 80)
APPEARANCE_RANGE = (80, 176)
DEGRADATION_RANGE = (176, 248)
PIXEL_NOISE_RANGE = (248, 256)

# Fitted sensors subdivide APPEARANCE_RANGE.
SENSOR_SELECTION_RANGE = (80, 81)
FITTED_APPEARANCE_RANGE = (81, 158)
TEXTURE_NOISE_RANGE = (158, 160)
FITTED_NOISE_RANGE = (160, 174)
SENSOR_SCALE_RANGE = (174, 176)

# z_control, which is no network's input. An impression has one capture type, so all types use the same ranges.
FRAMING_RANGE = (0, 4)
CAPTURE_GEOMETRY_RANGE = (4, 64)
SKIN_CONDITION_RANGE = (64, 112)
CAPTURE_APPEARANCE_RANGE = (112, 160)
SURFACE_RANGE = (160, 256)
