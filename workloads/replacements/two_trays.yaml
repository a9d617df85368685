format: 1
description: A decode on two trays, where the all-reduces take nearly half of the step.
command: estimate
model: llama-3.1-8b
tp: 8
batch: 48
replace: [tray_all_reduce.py]
