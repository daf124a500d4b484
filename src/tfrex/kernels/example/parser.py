"""The decoder's record parser. Runs without the GIL."""

import cython
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.tfrex.kernels.common.kinds import KIND_BYTES, KIND_FLOAT, KIND_INT64, KIND_STEPS, KIND_UNSET
from cython.cimports.tfrex.kernels.common.memory import grow_array
from cython.cimports.tfrex.kernels.common.sizes import MAX_MESSAGE_BYTES
from cython.cimports.tfrex.kernels.common.spans import Span
from cython.cimports.tfrex.kernels.common.text import has_control, is_utf8
from cython.cimports.tfrex.kernels.common.varints import count_varints
from cython.cimports.tfrex.kernels.common.wire import (
    FIELD_1,
    FIELD_2,
    FIELD_3,
    FIXED32_1,
    VARINT_1,
    WireField,
    read_field,
)
from cython.cimports.tfrex.kernels.common.words import load32, load64, pack_headers
from cython.cimports.tfrex.kernels.example.columns import Cell, Cells
from cython.cimports.tfrex.kernels.example.decoder_state import (
    CONTROL_IN_KEY,
    NO_MEMORY,
    UNKNOWN_IN_ENTRY,
    UNKNOWN_ONLY,
    Builder,
    DecoderState,
    RecentKey,
    find_builder,
    materialize_cells,
)
from cython.cimports.tfrex.kernels.example.parser import ScalarTest

# Lookup tables replace branches, which would be mispredicted where the order of the keys changes.
_KEY_MASKS = cython.declare(uint64_t[25], [(1 << 8 * min(size, 8)) - 1 for size in range(25)])
_SCALAR_TESTS = cython.declare(ScalarTest[512])  # By 4 * size + kind.
for _size in range(128):
    _SCALAR_TESTS[4 * _size + KIND_FLOAT] = ScalarTest(0, _size != 4)
    _SCALAR_TESTS[4 * _size + KIND_INT64] = ScalarTest(0, 1)
    if 0 < _size <= 8:  # Every byte of a varint but the last has its top bit set.
        _top_bits = int.from_bytes((b"\x80" * _size).rjust(8, b"\0"), "little")
        _SCALAR_TESTS[4 * _size + KIND_INT64] = ScalarTest(_top_bits, _top_bits ^ 1 << 63)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _set_error(state: cython.pointer[DecoderState], error: cython.int) -> cython.bint:
    state.error = error
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_records(
    state: cython.pointer[DecoderState], records: cython.pointer[cython.const[Span]], stop: cython.Py_ssize_t
) -> cython.Py_ssize_t:
    """Parse records from `state.row` to `stop`. Return the index of the first invalid one, or `stop`."""
    while state.row < stop and _read_record(state, records[state.row]):
        state.row += 1
    return state.row


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _read_record(state: cython.pointer[DecoderState], record: Span) -> cython.bint:
    """Parse one record. An Example has the encoding of a SequenceExample without feature lists."""
    ptr: cython.p_const_uchar = record.start
    end: cython.p_const_uchar = ptr + record.size
    has_entry: cython.bint = False
    state.unknown_fields = False
    if record.size > MAX_MESSAGE_BYTES:
        return False
    while ptr < end:
        section: WireField = read_field(ptr, end, 0)
        if section.end == cython.NULL:
            return False
        if section.tag in (FIELD_1, FIELD_2):
            ptr = section.body
            while ptr < section.end:
                if section.tag == FIELD_1:
                    next_ptr: cython.p_const_uchar = _read_short_entries(state, ptr, section.end)
                    if next_ptr == cython.NULL:
                        return False
                    ptr, has_entry = next_ptr, has_entry or next_ptr != ptr
                    if ptr == section.end:
                        break
                entry: WireField = read_field(ptr, section.end, 1)
                if entry.end == cython.NULL:
                    return False
                if entry.tag != FIELD_1:
                    state.unknown_fields = True
                elif _read_entry(state, entry, section.tag == FIELD_2):
                    has_entry = True
                else:
                    return False
                ptr = entry.end
        else:
            state.unknown_fields = True
        ptr = section.end
    return has_entry or not state.unknown_fields or _set_error(state, UNKNOWN_ONLY)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _read_short_entries(
    state: cython.pointer[DecoderState], ptr: cython.p_const_uchar, end: cython.p_const_uchar
) -> cython.p_const_uchar:
    """Parse entries of a key and one run in under 128 bytes, whose five headers can be checked at once.

    Return a pointer to the first other entry, or NULL on error.
    """
    while end - ptr > 10:
        entry_size: cython.Py_ssize_t = ptr[1]
        key: Span = Span(ptr + 4, ptr[3])
        size: cython.Py_ssize_t = entry_size - key.size - 8
        next_ptr: cython.p_const_uchar = ptr + 2 + entry_size
        if load32(ptr) & 0x00FF80FF != FIELD_1 * 0x010001 or size < 1 or next_ptr > end:
            break
        headers: uint64_t = load64(key.start + key.size - 2) >> 16
        kind: uint32_t = headers >> 19 & 3
        if headers != pack_headers(kind, size) or not kind:
            break
        builder: cython.pointer[Builder] = _lookup_builder(state, key)
        if builder == cython.NULL:
            return cython.NULL
        if builder.scalar_kind == kind and builder.run_count == state.row and _is_scalar(kind, next_ptr, size):
            builder.runs[builder.run_count] = Span(next_ptr - size, size)
            builder.run_count += 1
        elif builder != cython.address(state.discard) or not _is_scalar(kind, next_ptr, size):
            _start_cell(state, builder)
            cell: Cell = Cell(state.row, kind, 0, 0)
            if not _add_run(state, builder, WireField(FIELD_1, next_ptr - size, next_ptr), cython.address(cell)):
                return cython.NULL
            if not _add_cell(state, cython.address(builder.cells), cell):
                return cython.NULL
        ptr = next_ptr
    return ptr


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _is_scalar(kind: uint32_t, end: cython.p_const_uchar, size: cython.Py_ssize_t) -> cython.bint:
    """Whether a run of under 128 bytes is exactly one value."""
    return load64(end - 8) & _SCALAR_TESTS[4 * size + kind].mask == _SCALAR_TESTS[4 * size + kind].bits


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _lookup_builder(state: cython.pointer[DecoderState], key: Span) -> cython.pointer[Builder]:
    """Call `find_builder` through the cache of recent keys. At least 7 readable bytes must follow `key`."""
    if not 0 < key.size <= 24:
        return find_builder(state, key, False)
    tail: cython.Py_ssize_t = max(key.size - 8, 0)
    first: uint64_t = load64(key.start) & _KEY_MASKS[key.size]
    middle: uint64_t = load64(key.start + (tail >> 1)) & _KEY_MASKS[key.size]
    last: uint64_t = load64(key.start + tail) & _KEY_MASKS[key.size]
    mixed: uint64_t = ((first >> 5) + (middle >> 3) + last) * cython.cast(uint64_t, 0x9E3779B97F4A7C15)
    recent: cython.pointer[RecentKey] = state.recent + (mixed >> 53 & state.recent_mask)
    if (recent.first ^ first) | (recent.middle ^ middle) | (recent.last ^ last) | (recent.size ^ key.size):
        builder: cython.pointer[Builder] = find_builder(state, key, False)
        if builder == cython.NULL:
            return builder
        recent[0] = RecentKey(first, middle, last, key.size, builder)
    return recent.builder


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _start_cell(state: cython.pointer[DecoderState], builder: cython.pointer[Builder]) -> cython.void:
    """Discard an earlier entry with the same key in this record: protobuf keeps the last one."""
    if builder == cython.address(state.discard):
        builder.cells.count = builder.steps.count = builder.run_count = 0
    elif builder.scalar_kind:
        materialize_cells(builder)
    if builder.cells.count and builder.cells.items[builder.cells.count - 1].row == state.row:
        builder.cells.count -= 1
        builder.run_count -= builder.cells.items[builder.cells.count].runs
        if builder.is_list:
            builder.steps.count -= builder.cells.items[builder.cells.count].count


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _read_entry(state: cython.pointer[DecoderState], entry: WireField, is_list: cython.bint) -> cython.bint:
    # The last key field applies and may follow the values, so they are parsed in a second pass.
    key: Span = Span(entry.body, 0)
    first_value: cython.p_const_uchar = cython.NULL
    ptr: cython.p_const_uchar = entry.body
    field: WireField
    while ptr < entry.end:
        field = read_field(ptr, entry.end, 2)
        if field.end == cython.NULL:
            return False
        if field.tag == FIELD_1:
            if key.size and not is_utf8(key.start, key.size):
                return False
            key = Span(field.body, field.end - field.body)
        elif field.tag != FIELD_2:
            return _set_error(state, UNKNOWN_IN_ENTRY)
        elif first_value == cython.NULL:
            first_value = ptr
        ptr = field.end
    if first_value == cython.NULL and has_control(key.start, key.size, False):
        return _set_error(state, CONTROL_IN_KEY)
    builder: cython.pointer[Builder] = find_builder(state, key, is_list)
    if builder == cython.NULL:
        return False
    _start_cell(state, builder)
    cell: Cell = Cell(state.row, KIND_STEPS if is_list else KIND_UNSET, 0, 0)
    ptr = entry.end if first_value == cython.NULL else first_value
    while ptr < entry.end:
        field = read_field(ptr, entry.end, 2)
        if field.tag == FIELD_2:
            if is_list:
                if not _read_steps(state, builder, field, cython.address(cell)):
                    return False
            elif not _read_feature(state, builder, field, cython.address(cell), 3):
                return False
        ptr = field.end
    return _add_cell(state, cython.address(builder.cells), cell)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _read_steps(
    state: cython.pointer[DecoderState], builder: cython.pointer[Builder], steps: WireField, cell: cython.pointer[Cell]
) -> cython.bint:
    ptr: cython.p_const_uchar = steps.body
    while ptr < steps.end:
        field: WireField = read_field(ptr, steps.end, 3)
        if field.end == cython.NULL:
            return False
        if field.tag == FIELD_1:
            step: Cell = Cell(builder.steps.count, KIND_UNSET, 0, 0)
            if not _read_feature(state, builder, field, cython.address(step), 4):
                return False
            if not _add_cell(state, cython.address(builder.steps), step):
                return False
            cell.count += 1
            cell.runs += step.runs
        ptr = field.end
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _read_feature(
    state: cython.pointer[DecoderState],
    builder: cython.pointer[Builder],
    feature: WireField,
    cell: cython.pointer[Cell],
    depth: cython.int,
) -> cython.bint:
    """Parse a Feature. As in protobuf, lists of one kind are concatenated, and another kind replaces them."""
    ptr: cython.p_const_uchar = feature.body
    while ptr < feature.end:
        values: WireField = read_field(ptr, feature.end, depth)
        if values.end == cython.NULL:
            return False
        if values.tag in (FIELD_1, FIELD_2, FIELD_3):
            kind: uint32_t = values.tag >> 3
            if kind != cell.kind:
                builder.run_count -= cell.runs
                cell.kind, cell.count, cell.runs = kind, 0, 0
            ptr = values.body
            while ptr < values.end:
                run: WireField = read_field(ptr, values.end, depth + 1)
                if run.end == cython.NULL or not _add_run(state, builder, run, cell):
                    return False
                ptr = run.end
        ptr = values.end
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _add_run(
    state: cython.pointer[DecoderState], builder: cython.pointer[Builder], run: WireField, cell: cython.pointer[Cell]
) -> cython.bint:
    """Append one field of a list. An unpacked number has the same bytes as a packed run of length one."""
    size: cython.Py_ssize_t = run.end - run.body
    count: cython.Py_ssize_t = 1
    if cell.kind == KIND_BYTES:
        if run.tag != FIELD_1:
            return True
    elif not size:
        return True
    elif cell.kind == KIND_FLOAT and run.tag in (FIELD_1, FIXED32_1):
        count = -1 if size & 3 else size >> 2
    elif cell.kind == KIND_INT64 and run.tag in (FIELD_1, VARINT_1):
        if size > 8 or not _is_scalar(KIND_INT64, run.end, size):
            count = count_varints(run.body, size)
    else:
        return True
    if count < 0:
        return False
    if builder.run_count == builder.run_capacity and not grow_array(
        cython.address(builder.runs), cython.address(builder.run_capacity), state.expected_cells, cython.sizeof(Span)
    ):
        return _set_error(state, NO_MEMORY)
    builder.runs[builder.run_count] = Span(run.body, size)
    builder.run_count += 1
    cell.count += count
    cell.runs += 1
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _add_cell(state: cython.pointer[DecoderState], cells: cython.pointer[Cells], cell: Cell) -> cython.bint:
    if cells.count == cells.capacity and not grow_array(
        cython.address(cells.items), cython.address(cells.capacity), state.expected_cells, cython.sizeof(Cell)
    ):
        return _set_error(state, NO_MEMORY)
    cells.items[cells.count] = cell
    cells.count += 1
    return True
