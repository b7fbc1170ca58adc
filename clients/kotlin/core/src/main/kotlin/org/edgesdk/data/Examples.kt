package org.edgesdk.data

import org.edgesdk.DataException
import org.edgesdk.Tensor
import org.edgesdk.bundle.Manifest
import java.nio.ByteBuffer
import java.util.IdentityHashMap

/** A device's examples, before they are fitted to a job. Give the same object again, and it is not read again. */
internal sealed interface Examples {
    /** Those of a store. It serves many jobs, so one that does not fit this job is no mistake, and is left out. */
    class Stored(val snapshot: Snapshot) : Examples

    /**
     * Whole named arrays, with an example in each row, all of which must fit.
     *
     * @property origin what messages call them, such as their file's name.
     * @property test the app's own test examples. With any, no other is held back.
     */
    class Arrays(val origin: String, val arrays: Map<String, Tensor>, val test: Arrays? = null) : Examples
}

/**
 * @property leftOut why the first stored example that does not fit the job was left out, if any was.
 * @property times a time for each example in [train], if they have times, which a holdout by time goes by.
 */
internal class Fitted(
    val train: Dataset,
    val test: Dataset? = null,
    val leftOut: String? = null,
    val times: List<Double>? = null,
)

/** Fits examples to one job, and keeps the latest, so that a store's segment is read once however the store changes. */
internal class Fitter(private val manifest: Manifest) {
    private var latest: Pair<Examples, Fitted>? = null
    private var segments: Map<Segment, Part> = emptyMap()

    /** Throws a [DataException] for arrays that do not fit, and a `StorageException` for a damaged store. */
    fun fit(examples: Examples): Fitted {
        latest?.takeIf { (earlier, _) -> earlier.isSameAs(examples) }?.let { return it.second }
        latest = null
        return when (examples) {
            is Examples.Arrays -> fitArrays(examples)
            is Examples.Stored -> fitStored(examples.snapshot)
        }.also { latest = examples to it }
    }

    private fun Examples.isSameAs(other: Examples): Boolean {
        if (this !is Examples.Stored || other !is Examples.Stored) return this === other
        val (old, new) = listOf(snapshot.segments, other.snapshot.segments)
        return old.size == new.size && old.indices.all { old[it] === new[it] }
    }

    private fun fitArrays(examples: Examples.Arrays): Fitted {
        val fields = Fields(examples.origin, examples.arrays)
        val train = fields.fit(manifest)
        val times = manifest.holdoutTime?.let { time ->
            fields.times(time).also {
                fields.requireSameRows(mapOf("the features" to train.size, time.column to it.size))
            }
        }
        val test = examples.test?.run { Fields(origin, arrays).fit(manifest) }
        return Fitted(train, test?.takeIf { it.size > 0 }, times = times)
    }

    private fun fitStored(snapshot: Snapshot): Fitted {
        segments = snapshot.segments.associateWithTo(IdentityHashMap()) { segments[it] ?: fitSegment(it) }
        val parts = snapshot.segments.map(segments::getValue)
        val rows = parts.flatMap { it.rows }
        var place = 0
        fun nextValues(): (Int) -> ByteBuffer = (place++).let { at -> { row -> rows[row][at].duplicate() } }
        val features = manifest.features.mapValues { (_, it) -> Dataset.Column.of(it, manifest, nextValues()) }
        val labels = manifest.labels.mapValues { (_, it) -> Dataset.Column.of(it, manifest, nextValues()) }
        val leftOut = parts.firstNotNullOfOrNull { it.leftOut }
        return Fitted(Dataset(rows.size, features, labels), null, leftOut, parts.flatMap { it.times })
    }

    private fun fitSegment(segment: Segment): Part {
        var leftOut: String? = null
        val times = ArrayList<Double>()
        val raw = manifest.features.values.flatMap { it.encoding?.rules.orEmpty() }.map { it.column }
        val rows = segment.mapNotNull { record ->
            val example = reading(segment.file, record::toExample)
            try {
                val fields = Fields.of("a stored example", example).withGaps(raw, manifest.holdoutTime?.column)
                val fitted = fields.fit(manifest)
                times += manifest.holdoutTime?.let { fields.times(it).single() } ?: (record.added / 1000.0)
                (fitted.features.values + fitted.labels.values).map { it.bytesOf(0) }
            } catch (error: DataException) {
                leftOut = leftOut ?: error.message
                null
            }
        }
        return Part(rows, times, leftOut)
    }

    /** Each of the [rows] has its features and then its labels. They are views of the file, unless converted. */
    private class Part(val rows: List<List<ByteBuffer>>, val times: List<Double>, val leftOut: String?)
}
