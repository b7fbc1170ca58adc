package org.edgesdk.bundle

import kotlinx.serialization.SerialName
import kotlinx.serialization.Serializable
import org.edgesdk.DType
import org.edgesdk.data.categoryKey

private const val MAX_WIDTH = 20_000
private const val MAX_BYTES = 256

/** How one input is made of a record's columns: what its [rules] give, side by side. */
@Serializable
internal data class Encoding(val dtype: DType, val rules: List<Rule>) {
    init {
        require(dtype == DType.F32 || dtype == DType.I64) { "an encoding should be float32 or int64" }
        require(width in 1..MAX_WIDTH) { "an encoding should make from 1 to $MAX_WIDTH numbers" }
    }

    /** In a float32 input a place is a one-hot vector, and in an int64 input it is an index. */
    val width: Long get() = rules.flatMap(Rule::places).sumOf { if (dtype == DType.I64) 1L else it?.toLong() ?: 1L }

    val shape: List<Int> get() = if (dtype == DType.I64 && width == 1L) emptyList() else listOf(width.toInt())
}

/** One column's rule. Its [type] says which of the other properties count. */
@Serializable
internal data class Rule(
    val type: Type,
    val column: String,
    val fill: Double? = null,
    val clip: List<Double>? = null,
    val log: Boolean = false,
    val mean: Double = 0.0,
    val std: Double = 1.0,
    val values: List<String> = emptyList(),
    val buckets: Int = 2,
    val parts: List<DatePart> = emptyList(),
    val format: DateFormat = DateFormat.YMD,
    val bytes: Int = 0,
) {
    init {
        require(std > 0 && buckets >= 2 && (clip == null || clip.size == 2)) { "a column's rule is out of range" }
        require(bytes in 0..MAX_BYTES) { "a cell's rule spells too many bytes" }
    }

    /** For each value that the rule gives, how many places it has, or null if it is an amount. */
    val places: List<Int?>
        get() = when (type) {
            Type.NUMBER -> listOf(null)
            Type.CATEGORY -> listOf(1 + values.size)
            Type.HASH -> listOf(buckets)
            Type.CELL -> List(3 + bytes) { null }
            Type.DATE -> parts.map(DatePart::places)
        }

    /** The place of each of the [values], by its key. */
    val vocabulary: Map<String, Int> by lazy { values.withIndex().associate { categoryKey(it.value) to it.index + 1 } }

    @Serializable
    enum class Type {
        @SerialName("number")
        NUMBER,

        @SerialName("category")
        CATEGORY,

        @SerialName("hash")
        HASH,

        @SerialName("cell")
        CELL,

        @SerialName("date")
        DATE,
    }
}

/** A column of times, and how they are written. */
@Serializable
internal data class TimeColumn(val column: String, val format: DateFormat = DateFormat.YMD)

/**
 * @property order where the year, the month and the day stand among a date's three numbers, counting from 1.
 * @property perSecond how many of the format's units make a second, if it is one of numbers.
 */
@Serializable
internal enum class DateFormat(val order: List<Int> = listOf(1, 2, 3), val perSecond: Int? = null) {
    @SerialName("ymd")
    YMD,

    @SerialName("dmy")
    DMY(listOf(3, 2, 1)),

    @SerialName("mdy")
    MDY(listOf(3, 1, 2)),

    @SerialName("seconds")
    SECONDS(perSecond = 1),

    @SerialName("milliseconds")
    MILLISECONDS(perSecond = 1000),
}

@Serializable
internal enum class DatePart(val places: Int?) {
    @SerialName("year")
    YEAR(null),

    @SerialName("month")
    MONTH(13),

    @SerialName("day")
    DAY(32),

    @SerialName("weekday")
    WEEKDAY(8),

    @SerialName("hour")
    HOUR(25),
}
