package org.edgesdk.data

import org.edgesdk.DType
import org.edgesdk.DataException
import org.edgesdk.Example
import org.edgesdk.Tensor
import org.edgesdk.bundle.Feature
import org.edgesdk.bundle.Label
import org.edgesdk.tensor.convertedTo
import org.edgesdk.tensor.elements
import org.edgesdk.tensor.fill
import org.edgesdk.tensor.heapTensor
import org.edgesdk.tensor.isFloat
import org.edgesdk.tensor.rows
import java.text.Normalizer
import java.util.SortedMap
import java.util.TreeMap
import kotlin.math.abs
import kotlin.math.floor

/**
 * Named [arrays] with an example in each row, and the rules that fit them to a job. One example may have [texts].
 *
 * @param exampleAt gives the row that a message names for a row of the arrays, if they have another kind of row.
 */
internal class Fields(
    val origin: String,
    val arrays: Map<String, Tensor>,
    private val texts: Map<String, String> = emptyMap(),
    private val exampleAt: ((Int) -> Int?)? = null,
) {
    fun feature(name: String, feature: Feature): Tensor {
        val field = feature.encoding?.let { Field(name, encode(it)) }
            ?: gather(name, feature.columns, feature.dtype, ::find)
        feature.limit?.let { limit ->
            field.refuseAny("is not an id from 0 to ${limit - 1}; correct it") { it < 0 || it >= limit }
        }
        return field.shaped(feature.shape).converted(feature.dtype)
    }

    /** Returns what [read] makes of each raw cell in a [column]. It is given a way to refuse the cell. */
    fun <T> mapCells(column: String, read: (cell: Any, refuse: (String) -> Nothing) -> T): List<T> {
        texts[column]?.let { text -> return listOf(read(text) { refuse(column, "has a value that $it") }) }
        val field = Field(column, array(column)).shaped(emptyList())
        val (values, bytes) = field.values.run { elements to buffer }
        return List(values.size) { row ->
            val cell: Any = if (field.values.dtype == DType.I64) bytes.getLong(row * 8) else values[row]
            read(cell) { field.refuseAt(row, it) }
        }
    }

    /** Returns a stored example with a gap for each of the raw [columns] that it lacks, unless it lacks them all. */
    fun withGaps(columns: List<String>, time: String?): Fields {
        val lacking = (columns + listOfNotNull(time)).filter { it !in arrays && it !in texts }
        if (lacking.isEmpty() || (columns.isNotEmpty() && lacking.containsAll(columns))) return this
        return Fields(origin, arrays, TreeMap(texts as SortedMap).apply { lacking.forEach { put(it, "") } })
    }

    /** Reads the [columns] side by side, unless there are none, or one array called [name] is in their place. */
    private fun gather(name: String, columns: List<String>?, dtype: DType, read: (String) -> Field): Field {
        val isWhole = (arrays[name]?.shape?.size ?: 0) > 1
        if (columns.isNullOrEmpty() || (isWhole && !columns.all { it in arrays || it in texts })) return read(name)
        val fields = columns.map { read(it).shaped(emptyList()) }
        requireSameRows(fields.associate { it.name to it.values.rows })
        val values = fields.map { it.converted(dtype).elements }
        val stacked = heapTensor(dtype, listOf(fields.first().values.rows, values.size))
        return Field(name, stacked.fill { values[it % values.size][it / values.size] })
    }

    fun label(name: String, label: Label): Tensor {
        val field = gather(name, label.columns, label.dtype) { numbered(it, label.classes) }
        val axis = label.classAxis.mod(1 + label.shape.size) - 1
        val classes = label.shape.getOrElse(axis) { 1 }
        when {
            label.kind == Label.Kind.VALUE -> Unit
            label.kind == Label.Kind.INDEX -> field.requireClasses(label.classCount, label.ignoreIndex)
            classes > 1 && field.shape.product() * classes == label.shape.product() -> return field.oneHot(label, axis)
            else -> field.refuseAny("is not a target from 0 to 1; correct it") { it < 0 || it > 1 }
        }
        return field.shaped(label.shape).converted(label.dtype)
    }

    /** Returns a label as class numbers. Numbers are those already, unless the [classes] are numbers too. */
    private fun numbered(name: String, classes: List<String>?): Field {
        fun numberOf(text: String): Double = classes?.numberOf(text)?.toDouble()
            ?: refuse(name, "holds a value that is not one of the job's classes; correct it")

        texts[name]?.let { text -> return Field(name, heapTensor(DType.I64, listOf(1)).fill { numberOf(text) }) }
        val field = find(name)
        if (classes.isNullOrEmpty() || classes.any { meaningOf(it) !is Double }) return field
        val values = field.values.elements
        val isNarrow = field.values.dtype == DType.F32 // The shortest text of a float is what its owner wrote.
        val numbers = heapTensor(DType.I64, field.values.shape)
        return Field(name, numbers.fill { numberOf(if (isNarrow) "${values[it].toFloat()}" else "${values[it]}") })
    }

    private fun find(name: String) = Field(name, array(name)).apply {
        if (values.dtype.isFloat) refuseAny("is NaN or infinite; fill it in") { !it.isFinite() }
    }

    fun array(name: String): Tensor {
        if (name in texts) refuse(name, "holds text, but the job reads numbers there; store numbers")
        val values = arrays[name]
            ?: refuse(name, "is missing; add it beside ${(arrays.keys + texts.keys).joinToString(limit = 8)}")
        if (values.shape.isEmpty()) refuse(name, "is a single number; give it a row for each example")
        return values
    }

    /** Returns the number of [rows] that each array has, once they all have the same. */
    fun requireSameRows(rows: Map<String, Int>): Int {
        val (first, count) = rows.entries.first()
        val other = rows.entries.find { it.value != count } ?: return count
        refuse(other.key, "has ${other.value} rows, and '$first' $count; make them equal")
    }

    fun refuse(name: String, problem: String): Nothing = throw DataException("in $origin, '$name' $problem")

    private inner class Field(val name: String, val values: Tensor) {
        /** The shape of one example. */
        val shape get() = values.shape.drop(1)

        inline fun refuseAny(problem: String, isWrong: (Double) -> Boolean) {
            values.elements.indexOfFirst(isWrong)?.let { refuseAt(it, problem) }
        }

        fun refuseAt(index: Int, problem: String): Nothing {
            val own = (index / shape.product()).toInt()
            val row = if (exampleAt == null) own.takeIf { values.rows > 1 } else exampleAt.invoke(own)
            refuse(name, "has a value${row?.let { " in row $it" }.orEmpty()} that $problem")
        }

        /** A vector may be folded or unfolded, and axes of 1 may come and go, but no axes may change places. */
        fun shaped(wanted: List<Int>): Field {
            val (axes, wantedAxes) = listOf(shape, wanted).map { sizes -> sizes.filter { it != 1 } }
            if (shape.product() != wanted.product() || (axes != wantedAxes && axes.size != 1 && wantedAxes.size != 1)) {
                refuse(name, "has examples of shape $shape, but the job takes $wanted; reshape or transpose it")
            }
            return Field(name, values.reshape(listOf(values.rows) + wanted))
        }

        fun converted(dtype: DType): Tensor {
            when {
                dtype == DType.BOOL -> refuseAny("is not 0 or 1; correct it") { it != 0.0 && it != 1.0 }
                dtype == values.dtype -> Unit
                dtype == DType.F32 -> refuseAny("is too large for float32; rescale it") { it.toFloat().isInfinite() }
                else -> refuseAny("is not a whole number; correct it") { it != floor(it) || abs(it) >= Long.MAX_VALUE }
            }
            return values.convertedTo(dtype)
        }

        fun requireClasses(count: Int?, ignored: Long?) {
            val last = count?.minus(1) ?: Int.MAX_VALUE
            refuseAny("is not a class number from 0 to $last; correct it") {
                it != floor(it) || ((it < 0 || it > last) && it.toLong() != ignored)
            }
        }

        /** Turns class numbers into weights along an example's [axis]. */
        fun oneHot(label: Label, axis: Int): Tensor {
            val count = label.shape[axis]
            requireClasses(count, ignored = null)
            val numbers = shaped(label.shape.filterIndexed { index, _ -> index != axis }).values.elements
            val inner = label.shape.drop(axis + 1).fold(1, Int::times)
            return heapTensor(label.dtype, listOf(values.rows) + label.shape).fill {
                if (numbers[it / (inner * count) * inner + it % inner].toInt() == it / inner % count) 1.0 else 0.0
            }
        }
    }

    companion object {
        /** Returns the fields of one [example], as a single row. Their names match in any letter case. */
        fun of(origin: String, example: Example): Fields {
            val order = ignoringCase(example.arrays.keys + example.texts.keys)
            val arrays = example.arrays.mapValues { (_, it) -> it.reshape(listOf(1) + it.shape) }
            return Fields(origin, arrays.toSortedMap(order), example.texts.toSortedMap(order))
        }
    }
}

private fun List<Int>.product(): Long = fold(1L) { product, size -> product * size }

/** Returns the number of the class that is written as [text], or else of the only one that means the same. */
private fun List<String>.numberOf(text: String): Int? = indexOf(text).takeIf { it >= 0 }
    ?: meaningOf(text).let { meaning -> indices.singleOrNull { meaningOf(this[it]) == meaning } }

private val NUMBER = Regex("""[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?""")
private val SPACES = Regex("\\s+")

/** Returns a key that is equal for `Walk` and `walk`, and for `1` and `1.0`. */
private fun meaningOf(text: String): Any = text.folded().let { if (NUMBER.matches(it)) it.toDouble() + 0.0 else it }

/** Returns an order in which `Pace` is `pace`, unless both are among the [names]. */
private fun ignoringCase(names: Set<String>): Comparator<String> {
    val known = names.associateWith(String::folded)
    val ambiguous = known.values.groupingBy { it }.eachCount().filterValues { it > 1 }.keys
    return compareBy { name -> (known[name] ?: name.folded()).takeIf { it !in ambiguous } ?: name }
}

private fun String.folded() = Normalizer.normalize(this, Normalizer.Form.NFKC).trim().replace(SPACES, " ").lowercase()
