"""A control processor's own work: loops, registers and the terms of its next instruction."""

import cython

if not cython.compiled:
    import maiaray.emulator.chip.microcode_structs as ops
    from maiaray.emulator.chip.microcode_structs import value_of
    from maiaray.emulator.chip.state_structs import Processor


def reach_row(processor: Processor) -> bool:
    """Take steps up to the next that issues a row. False at the program's end, or out of credit.

    The processor's last word is its credit: how many more loop iterations it may start before its
    work is audited against the limits. After an error, the processor is at the step that failed.
    """
    words, step = processor.words, processor.step
    count = cython.cast(cython.size_t, processor.word_count)
    while True:
        while step.code == ops.ASSIGN:
            processor.step = step
            source = step.source + words[step.source_index]
            target = step.target + words[step.target_index]
            if max(cython.cast(cython.size_t, source), cython.cast(cython.size_t, target)) >= count:
                raise IndexError(f"there is no register {source}, or none {target}")
            value = value_of(words, step.a) + words[source]
            # A ring's cursor wraps without a branch. With a factor of 0, nothing does.
            value = 0 if value == step.factor else value
            if cython.cast(cython.ulonglong, value) > cython.cast(
                cython.ulonglong, step.factor - 1
            ):
                value %= step.factor
            words[target] = value
            step += 1
        processor.step = step
        code = step.code
        if code in (ops.ISSUE, ops.STOP):
            return code == ops.ISSUE
        a, b, jump = value_of(words, step.a), value_of(words, step.b), 1
        if code == ops.END:
            if words[step.target] + 1 < words[step.target + 1]:
                words[step.target] += 1
                jump = step.jump
                if processor.watches:
                    _note_turn(processor, step.target)
        elif code == ops.LOOP:
            if a > 0:
                if processor.watches:
                    processor.watches[step.target].decoded = processor.decoded
                words[step.target], words[step.target + 1] = 0, a
                words[processor.word_count - 1] -= a
                if words[processor.word_count - 1] < 0:
                    processor.step += 1
                    return False
            else:
                jump = step.jump
        elif code == ops.SKIP:
            jump = 1 if a else step.jump
        elif code == ops.SUM:
            words[step.target] = a + step.factor * b
        elif code == ops.MULTIPLY:
            words[step.target] = a * b
        elif code == ops.DIVIDE:
            words[step.target] = a // b
        elif code == ops.MODULO:
            words[step.target] = a % b
        elif code == ops.MINIMUM:
            words[step.target] = min(a, b)
        elif code == ops.MAXIMUM:
            words[step.target] = max(a, b)
        elif code == ops.LESS:
            words[step.target] = a < b
        elif code == ops.EQUAL:
            words[step.target] = a == b
        step += jump


def _note_turn(processor: Processor, loop: int) -> None:
    watch, index = processor.watches + loop, processor.words[loop]
    watch.weight, watch.decoded = processor.decoded - watch.decoded, processor.decoded
    # This turn is to be compared with the next, and the last is never skipped.
    left = processor.words[loop + 1] - index - 2
    if not index & watch.mask and 1.0 * left * watch.weight > watch.least:
        processor.turned = min(processor.turned, loop) if processor.turned else loop
