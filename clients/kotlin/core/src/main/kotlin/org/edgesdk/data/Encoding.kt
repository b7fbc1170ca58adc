// Applying a job's rules to the columns of raw records.

package org.edgesdk.data

import org.edgesdk.DType
import org.edgesdk.Tensor
import org.edgesdk.bundle.DatePart
import org.edgesdk.bundle.Encoding
import org.edgesdk.bundle.Rule
import org.edgesdk.bundle.TimeColumn
import org.edgesdk.tensor.elements
import org.edgesdk.tensor.heapTensor
import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.security.MessageDigest

/** The amount of a cell that has no number, which is −2¹²⁷. Any other is clamped to half of this size. */
internal const val NO_AMOUNT = -1.7014118346046923E38

private const val NOT_A_DATE = "is not a date in the job's format, nor one such as 2024-01-31 18:30; correct it"

/** Returns an input, with a row for each record. */
internal fun Fields.encode(encoding: Encoding): Tensor {
    val columns = encoding.rules.map { rule -> mapCells(rule.column) { cell, refuse -> rule.apply(cell, refuse) } }
    val rows = requireSameRows(encoding.rules.zip(columns) { rule, cells -> rule.column to cells.size }.toMap())
    val input = heapTensor(encoding.dtype, listOf(rows) + encoding.shape)
    val output = input.elements
    var start = 0
    for (row in 0..<rows) {
        for ((rule, column) in encoding.rules.zip(columns)) {
            for ((value, places) in column[row].zip(rule.places)) {
                val count = places.takeIf { encoding.dtype == DType.F32 }
                if (count == null) output[start] = value else output[start + value.toInt()] = 1.0
                start += count ?: 1
            }
        }
    }
    return input
}

/** Returns a number for each record by which the later is the greater. A gap is earlier than any time. */
internal fun Fields.times(time: TimeColumn): List<Double> = mapCells(time.column) { cell, refuse ->
    momentIn(cell, time.format)?.run { clock - offset }
        ?: if (isGap(cell)) Double.NEGATIVE_INFINITY else numberIn(cell) ?: refuse(NOT_A_DATE)
}

/** Returns each amount or place that the rule gives for one [cell]. */
private fun Rule.apply(cell: Any, refuse: (String) -> Nothing): List<Double> = when (type) {
    Rule.Type.NUMBER -> listOf(standardised(cell, refuse))

    Rule.Type.CATEGORY -> listOf((vocabulary[categoryKey(cell)] ?: 0).toDouble())

    Rule.Type.HASH -> listOf(bucket(categoryKey(cell), buckets).toDouble())

    Rule.Type.CELL -> describeCell(cell, bytes)

    Rule.Type.DATE -> {
        val moment = if (isGap(cell)) null else momentIn(cell, format) ?: refuse(NOT_A_DATE)
        parts.map { moment?.part(it)?.toDouble() ?: 0.0 }
    }
}

private fun Rule.standardised(cell: Any, refuse: (String) -> Nothing): Double {
    val filled = when {
        isGap(cell) -> fill ?: refuse("is missing; fill it in")
        else -> numberIn(cell) ?: refuse("is not a finite number such as 1250.5; correct it")
    }
    // An app may hold a number as a Float or as a Double, and both must give the same bits.
    val narrow = filled.toFloat().coerceIn(-Float.MAX_VALUE, Float.MAX_VALUE).toDouble()
    val clipped = clip?.let { (low, high) -> minOf(maxOf(narrow, low), high) } ?: narrow
    val value = (((if (log) log1p(clipped) else clipped) - mean) / std).toFloat()
    return if (value.isFinite()) value + 0.0 else refuse("is too large once it is standardised; correct it")
}

/** Returns a cell's kind (a gap, text, a whole number or a fraction), its amount, its hash and its first [bytes]. */
internal fun describeCell(cell: Any, bytes: Int): List<Double> {
    val key = if (isGap(cell)) "" else categoryKey(cell)
    val number = numberIn(cell) ?: numberIn(key) // A key has no decimal comma.
    val amount = number?.coerceIn(NO_AMOUNT / 2, -NO_AMOUNT / 2)?.toFloat()?.plus(0.0)
    val kind = when {
        amount == null -> if (key.isEmpty()) 0.0 else 1.0
        else -> if (amount % 1 == 0.0) 2.0 else 3.0
    }
    val spelling = key.toByteArray().copyOf(bytes).map { it.toUByte().toDouble() }
    return listOf(kind, amount ?: NO_AMOUNT, bucket(key, 1 shl 24).toDouble()) + spelling
}

private fun bucket(key: String, buckets: Int): Long {
    val digest = ByteBuffer.wrap(MessageDigest.getInstance("SHA-256").digest(key.toByteArray()))
    return if (key in GAPS) 0 else 1 + digest.order(ByteOrder.LITTLE_ENDIAN).int.toUInt().toLong() % (buckets - 1)
}

private fun Moment.part(part: DatePart): Number = when (part) {
    DatePart.YEAR -> (shown.year - 2020) / 10.0
    DatePart.MONTH -> shown.monthValue
    DatePart.DAY -> shown.dayOfMonth
    DatePart.WEEKDAY -> shown.dayOfWeek.value
    DatePart.HOUR -> shown.hour + 1
}
