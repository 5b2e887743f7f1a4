"""The names in metrics.jsonl that the progress line, the dashboards and the report read."""

MAIN_LOSSES = ("mse", "consistency")  # A recipe that returns neither has only its total, `loss`.
DISTANCE, SETTINGS = "eval/frechet_distance", "eval/settings"
MODEL_FLOPS, TEACHER_FLOPS = "compute/model_flops", "compute/teacher_flops"
PARAMETERS, ACTIVE_PARAMETERS = "compute/parameters", "compute/active_parameters"
COSTS = (MODEL_FLOPS, TEACHER_FLOPS, PARAMETERS, ACTIVE_PARAMETERS)
THROUGHPUT = "speed/images_per_second"
