# FORWARD
from rubric_rm.training.machine import CPU_NOTICE as CPU_NOTICE
from rubric_rm.training.machine import choose_device as choose_device
from rubric_rm.training.machine import on_one_gpu as on_one_gpu
