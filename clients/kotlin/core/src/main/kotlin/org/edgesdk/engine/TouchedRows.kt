package org.edgesdk.engine

import org.edgesdk.DType
import org.edgesdk.DataException
import org.edgesdk.Tensor
import org.edgesdk.bundle.Role
import org.edgesdk.bundle.Slot
import org.edgesdk.tensor.copyFrom
import org.edgesdk.tensor.row
import org.edgesdk.tensor.rows

/** The rows of an embedding [table] that a task has looked up so far. A step trains only those, as a small table. */
internal class TouchedRows(private val name: String, private val table: Tensor) {
    /** Each such row's place in the small table. */
    private val places = HashMap<Int, Int>()

    /** Replaces each of the [indices] with its place in the small table, and returns the rows that are new to it. */
    fun locate(indices: Tensor): List<Int> = buildList {
        val values = indices.longs
        for (at in 0..<indices.size) {
            if (values[at] !in 0..<table.rows) {
                throw DataException("an example looks up row ${values[at]} of '$name', which has ${table.rows} rows")
            }
            val row = values[at].toInt()
            values.put(at, places.getOrPut(row) { places.size.also { add(row) } }.toLong())
        }
    }

    /** Puts into [cell] what the weight or state in [slot] [held] so far, and then its start for each [new] row. */
    fun grow(slot: Slot, held: Tensor?, new: List<Int>, cell: Cell) {
        val output = cell.reserve(DType.F32, listOf(places.size) + table.shape.drop(1)).buffer
        if (places.size > new.size) output.put(checkNotNull(held).buffer)
        if (slot.role == Role.WEIGHT) new.forEach { output.put(table.row(it)) }
        while (output.hasRemaining()) output.putFloat(slot.initial.toFloat())
    }

    /** Returns the whole table, in the memory of [cell], with the rows that have been [trained]. */
    fun whole(trained: Tensor?, cell: Cell): Tensor = cell.reserve(DType.F32, table.shape).copyFrom(table).apply {
        for ((row, place) in places) row(row).put(checkNotNull(trained).row(place))
    }
}
