package org.edgesdk.data

import kotlinx.serialization.json.JsonArray
import kotlinx.serialization.json.JsonElement
import kotlinx.serialization.json.JsonNull
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.json.booleanOrNull
import kotlinx.serialization.json.jsonObject
import kotlinx.serialization.json.jsonPrimitive
import org.edgesdk.DataException
import org.edgesdk.Encoder
import org.edgesdk.Example
import org.edgesdk.Tensor
import org.edgesdk.bundle.HoldoutRule
import org.edgesdk.bundle.TimeColumn
import org.edgesdk.pipeline.Holdout
import org.edgesdk.testing.double
import org.edgesdk.testing.list
import org.edgesdk.testing.tensors
import org.edgesdk.testing.text
import org.edgesdk.testing.vectors
import org.edgesdk.util.decodeJson
import org.junit.jupiter.api.Test
import org.junit.jupiter.api.TestFactory
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith

class ColumnsTest {
    @TestFactory
    fun `a cell has its key`() = vectors("columns", "keys") { case ->
        assertEquals(listOf(case.text("key")), fieldsOf(case.getValue("cell")).keys())
    }

    @TestFactory
    fun `records are encoded to the bit`() = vectors("columns", "records") { case ->
        val rows = encoded(case)
        for ((name, expected) in case.tensors("expected")) {
            val column = Dataset.Column.of(expected)
            rows.map { it.getValue(name) }.forEachIndexed { row, found ->
                assertEquals(expected.dtype to listOf(1) + column.shape, found.dtype to found.shape)
                assertEquals(column.bytesOf(row), found.buffer, "$name, row $row")
            }
        }
    }

    @TestFactory
    fun `a bad record is refused by its field`() = vectors("columns", "refused") { case ->
        assertContains(assertFailsWith<DataException> { encoded(case) }.message.orEmpty(), "'a'")
    }

    @TestFactory
    fun `the latest are held back, and never one that was trained on`() = vectors("columns", "holdouts") { case ->
        var notes = emptyMap<String, Tensor>()
        for (step in case.list("steps").map { it.jsonObject }) {
            val times = step.list("times").flatMap { fieldsOf(it).times(TimeColumn("a")) }
            val numbers = Dataset.Column.of(Tensor.of(LongArray(times.size) { it.toLong() }))
            val all = Dataset(times.size, mapOf("x" to numbers), emptyMap())
            val holdout = Holdout(Fitted(all, times = times), case.double("holdout"), HoldoutRule.TIME)
            val held = decodeJson<List<Int>>(step.getValue("held"))
            assertEquals(held, holdout.test(notes).numbers())
            assertEquals(all.indices - held.toSet(), holdout.train(notes).numbers())
            notes = holdout.afterTraining(notes)
        }
    }

    @Test
    fun `an id of 64 bits keeps every digit`() {
        assertEquals(listOf("9007199254740993"), Fields.of("it", Example { put("a", 9007199254740993L) }).keys())
    }

    @Test
    fun `a stored example may lack some columns, but not all`() {
        val fields = Fields.of("it", Example { put("B", 1) })
        assertEquals(listOf(""), fields.withGaps(listOf("a", "b"), null).keys())
        assertFailsWith<DataException> { fields.withGaps(listOf("a", "c"), null).keys() }
    }

    private fun Fields.keys() = mapCells("a") { cell, _ -> categoryKey(cell) }

    private fun Dataset.numbers() = indices.map { features.getValue("x").gather(listOf(it)).toLongArray()[0].toInt() }

    private fun encoded(case: JsonObject) =
        case.list("records").map { Encoder("${case["encodings"]}").encode(exampleOf(it.jsonObject)) }

    private fun fieldsOf(cell: JsonElement) = Fields.of("it", exampleOf(mapOf("a" to cell)))

    private fun exampleOf(record: Map<String, JsonElement>) = Example {
        for ((name, cell) in record) {
            when {
                cell is JsonNull -> put(name, "")
                cell is JsonArray -> put(name, FloatArray(cell.size))
                cell.jsonPrimitive.isString -> put(name, cell.jsonPrimitive.content)
                cell.jsonPrimitive.booleanOrNull != null -> put(name, "$cell".toBoolean())
                "$cell".toLongOrNull() != null -> put(name, "$cell".toLong())
                else -> put(name, "$cell".toDouble())
            }
        }
    }
}
