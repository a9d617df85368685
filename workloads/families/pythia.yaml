format: 1
description: A decode step of Pythia 1.4B, whose family is in a file beside this one.
command: estimate
model: pythia-1.4b.json
family: gpt_neox.py
tp: 2
batch: 8
