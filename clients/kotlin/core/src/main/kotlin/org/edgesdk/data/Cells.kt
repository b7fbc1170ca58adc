// What one raw cell means. A cell is a String, a Long or a Double. Every client must give the same answers to the bit,
// so nothing here rests on a locale, a time zone, or the platform's logarithm.

package org.edgesdk.data

import org.edgesdk.bundle.DateFormat
import java.math.BigDecimal
import java.text.Normalizer
import java.time.DateTimeException
import java.time.LocalDateTime
import java.time.ZoneOffset
import kotlin.math.abs
import kotlin.math.floor
import kotlin.math.sign

/** The keys of the cells that stand for a missing value. */
internal val GAPS = setOf("", "?", "na", "n/a", "#n/a", "nan", "null")

private val SPACES = Regex("[\t-\r \u0085\u1680\u2028\u2029\ufeff]+")
private val CASED = Regex("[A-Z\u00c0-\u052f\u1e00-\u1fff]")
private val DIGITS = Regex("""(-?)0*([0-9]+)(?:(?:\.|,(?![0-9]{3}\z))([0-9]+))?""")
private val NUMBER = Regex("""[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?""")
private val DATE = Regex(
    """([0-9]{1,4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,4})""" +
        """(?:(?:t|,? )([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}(?:\.[0-9]+)?))? ?([ap]m)? ?""" +
        """(?:z|utc|([-+])([0-9]{2}):?([0-9]{2})?)?)?""",
)

/** The seconds from 1970 to the years 1 and 10000. */
private val YEARS = -62_135_596_800.0..<253_402_300_800.0

/** Sets aside a text's letter width, its stray spaces, and the case of its Latin, Greek and Cyrillic letters. */
private fun String.plain(): String {
    val spaced = Normalizer.normalize(this, Normalizer.Form.NFKC).replace(SPACES, " ").trim(' ')
    return when (val text = spaced.replace(CASED) { it.value.lowercase() }.replace('ς', 'σ')) {
        "true" -> "1"
        "false" -> "0"
        else -> text
    }
}

/** Returns the spelling by which a category is looked up and an id is hashed. A number keeps four decimals. */
internal fun categoryKey(cell: Any): String {
    if (cell is Double) {
        if (!cell.isFinite()) return ""
        if (cell == floor(cell)) return "${BigDecimal(cell).toBigInteger()}"
        val size = BigDecimal(floor(abs(cell) * 10_000 + 0.5)).movePointLeft(4).toPlainString().trimEnd('0')
        return (if (cell < 0) "-" else "") + size.removeSuffix(".")
    }
    val text = "$cell".plain()
    val (sign, digits, decimals) = DIGITS.matchEntire(text)?.destructured ?: return text
    return if (decimals.any { it != '0' }) "$sign$digits.$decimals" else sign + digits
}

internal fun isGap(cell: Any): Boolean = if (cell is String) cell.plain() in GAPS else cell is Double && cell.isNaN()

/** Returns a cell's finite number, if it has one. Text must have a decimal point, and no grouping of thousands. */
internal fun numberIn(cell: Any): Double? =
    (if (cell is Number) cell.toDouble() else "$cell".plain().takeIf(NUMBER::matches)?.toDouble())
        ?.takeIf(Double::isFinite)

/**
 * @property clock the seconds since 1970 on the clock that a cell was written by. For a number, that is UTC.
 * @property offset how many seconds that clock is ahead of UTC, if the cell says.
 */
internal class Moment(val clock: Double, val offset: Int = 0) {
    val shown: LocalDateTime get() = LocalDateTime.ofEpochSecond(floor(clock).toLong(), 0, ZoneOffset.UTC)
}

/** Returns a cell's date and time, if it has one. Text that begins with the year suits every [format]. */
internal fun momentIn(cell: Any, format: DateFormat): Moment? {
    val count = format.perSecond?.let { numberIn(cell)?.div(it) }
    if (count != null) return Moment(count).takeIf { count in YEARS }
    val found = DATE.matchEntire((cell as? String ?: return null).plain())?.groupValues ?: return null
    val (year, month, day) = (if (found[1].length == 4) DateFormat.YMD else format).order.map(found::get)
    val (hour, minute, ahead, more) = listOf(4, 5, 9, 10).map { found[it].toIntOrNull() ?: 0 }
    val (second, half) = (found[6].toDoubleOrNull() ?: 0.0) to found[7]
    if (year.length != 4 || year == "0000" || second >= 60 || (half != "" && hour > 12)) return null
    val start = try {
        val ofDay = if (half == "") hour else hour % 12 + (if (half == "pm") 12 else 0)
        LocalDateTime.of(year.toInt(), month.toInt(), day.toInt(), ofDay, minute)
    } catch (_: DateTimeException) {
        return null
    }
    return Moment(
        start.toEpochSecond(ZoneOffset.UTC) + second,
        (ahead * 3600 + more * 60) * if (found[8] == "-") -1 else 1,
    )
}

/** Returns sign(x) ln(1 + |x|), by the four operations that every platform rounds alike. */
internal fun log1p(value: Double): Double {
    val exponent = Math.getExponent(1 + abs(value))
    val mantissa = Math.scalb(1 + abs(value), -exponent)
    val ratio = (mantissa - 1) / (mantissa + 1)
    val series = (31 downTo 1 step 2).fold(0.0) { sum, odd -> sum * (ratio * ratio) + 1.0 / odd }
    return sign(value) * (exponent * 0.6931471805599453 + 2 * ratio * series)
}
