format: 1
description: A training step, under another tenant's shuffle and a delay-based congestion control.
command: replay
workload: training
background: shuffle.csv
transport: ../transports/delay.py
chips: 0,4,8,12
