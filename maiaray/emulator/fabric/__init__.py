"""Packets, links, switches, the NIC transport and their faults."""
