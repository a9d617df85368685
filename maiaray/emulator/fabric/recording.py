"""Writes the records of messages and flows, word by word as in trace/words.py."""

from maiaray.emulator.fabric.flows import Flow
from maiaray.emulator.fabric.transfers import NicTransfer
from maiaray.emulator.trace.digest import chip_weight
from maiaray.emulator.trace.records import Recorder, WordBuffer


def record_message(
    recorder: Recorder, rank: int, send: NicTransfer, channels: int, end_ps: int
) -> None:
    entry = send.entry
    recorder.digest.add(
        chip_weight(rank),
        ~entry.peer,
        entry.row.index,
        entry.work,
        send.addressed_ps,
        send.delivered_ps,
    )
    if recorder.keeps_messages:
        words = recorder.messages
        words.put(rank)
        words.put(entry.peer)
        words.put(send.message % channels)
        words.put(send.message // channels)
        words.put(entry.identity)
        words.put(entry.operation)
        words.put(entry.work)
        words.put(send.packets)
        words.put(send.retransmits)
        words.put(entry.start_ps)
        words.put(send.addressed_ps)
        words.put(send.delivered_ps)
        words.put(end_ps)


def record_flow(words: WordBuffer, rank: int, flow: Flow, now_ps: int) -> None:
    words.put(rank)
    words.put(flow.connection.peer)
    words.put(flow.connection.priority)
    words.put(flow.group.switched)
    words.put(now_ps)
    words.put(flow.congestion.window_bytes if flow.windowed else -1)
    words.put(flow.in_flight_bytes if flow.windowed else -1)
    words.put(flow.round_trip_ps)
