"""Packets, links and the NIC transport."""
