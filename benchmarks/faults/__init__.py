"""Training jobs with planted faults, and healthy ones that look suspicious."""
