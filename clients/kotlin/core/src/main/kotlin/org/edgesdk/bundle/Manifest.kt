package org.edgesdk.bundle

import kotlinx.serialization.SerialName
import kotlinx.serialization.Serializable
import kotlinx.serialization.json.JsonObject
import org.edgesdk.DType
import org.edgesdk.compression.Compression
import org.edgesdk.privacy.Guarantee
import org.edgesdk.privacy.PrivateScores
import org.edgesdk.util.isDigest

/**
 * What a bundle says of itself. A key that is not here is refused, since ignoring it could change the work.
 *
 * @property score turns a batch's evaluation into totals. It is absent unless devices are asked to evaluate.
 * @property holdout the share of its examples that a device keeps out of training.
 * @property memory the peak resident bytes of a device's process, if the packager measured them.
 * @property files the SHA-256 of each file but the manifest and its signature.
 */
@Serializable
internal data class Manifest(
    val formatVersion: Int,
    val name: String,
    val features: Map<String, Feature>,
    val labels: Map<String, Label>,
    val weights: List<Weight>,
    val train: Program,
    val evaluate: Program,
    val split: SplitStep? = null,
    val score: Program? = null,
    val plan: Plan,
    val lr: Double,
    val componentTypes: List<String>,
    val operators: Map<String, Map<String, List<String>>> = emptyMap(),
    val privacy: Guarantee? = null,
    val exactBuffers: Boolean = false,
    val compression: Compression? = null,
    val holdout: Double? = null,
    val holdoutBy: HoldoutRule = HoldoutRule.ROW,
    val holdoutTime: TimeColumn? = null,
    val metrics: List<MetricSpec> = emptyList(),
    val summarised: Boolean = false,
    val privateScores: PrivateScores? = null,
    val eligibility: Eligibility? = null,
    val device: DeviceSettings = DeviceSettings(),
    val memory: Long? = null,
    val signer: String,
    val files: Map<String, String>,
) {
    init {
        fun namesOf(role: Role) = train.inputs.filter { it.role == role }.map { it.name }.toSet()

        require(features.isNotEmpty()) { "features: should not be empty" }
        require(namesOf(Role.FEATURE) == features.keys) { "train: should have a slot for each feature, and no other" }
        require(namesOf(Role.LABEL) == labels.keys) { "train: should have a slot for each label, and no other" }
        require(features.values.mapNotNull { it.madeFrom }.all(::isStoredSequence)) {
            "features: a length or a mask should be that of a sequence"
        }
        require(weights.distinctBy { it.name }.size == weights.size) { "weights: a name is repeated" }
        require(holdout == null || holdout in 0.0..0.5) { "holdout: should be from 0 to 0.5" }
        require(privacy !is Guarantee.DpSgd || split != null) { "split: privacy mode dp_sgd needs it" }
        require(privateScores == null || score != null) { "score: private_scores needs it" }
        require(files.values.all(String::isDigest)) { "files: should hold hashes" }
    }

    /** Returns how far every batch of a sequence is padded, however short its examples are. */
    fun leastLength(spec: Stored): Int = spec.length?.let { name ->
        listOfNotNull(train, evaluate, split?.gradient, score).maxOf { it.lengths[name]?.min ?: 1 }
    } ?: spec.shape.first()

    private fun isStoredSequence(name: String) =
        (features[name] ?: labels[name])?.pad != null && features[name]?.madeFrom == null

    /** The bytes of one version's weights. */
    val versionBytes: Long get() = weights.filter(Weight::isDownloaded).sumOf(Weight::bytes)

    /** The uploaded tensors that stay out of the clip norm. Under noise there are none, whatever a bundle says. */
    val unclipped: Set<String>
        get() = weights
            .filter { exactBuffers && privacy is Guarantee.NoNoise && it.kind == Weight.Kind.BUFFER && it.isUploaded }
            .mapTo(LinkedHashSet()) { it.name }
}

/** What a job may use of each device: [maxMemory] bytes, and so many [threads] unless the app chooses. */
@Serializable
internal data class DeviceSettings(val maxMemory: Long? = null, val threads: Int = 1) {
    init {
        require(threads > 0) { "device: threads should be positive" }
    }
}

/** What a feature and a label have in common. */
internal sealed interface Stored {
    val shape: List<Int>
    val dtype: DType

    /** What fills out a shorter example of a sequence. The first axis of [shape] is then the longest length. */
    val pad: Double?

    /** The name of that axis's free length. Without one, every batch is padded to the longest length. */
    val length: String?
}

/**
 * One input of the model as a device stores it: for one example, and before any transform.
 *
 * @property columns the single numbers that are stacked, in this order, to make it.
 * @property limit the size of the embedding that it indexes, if it does.
 * @property lengthOf the sequence whose length in each example it is. The device makes such a feature.
 * @property maskOf the sequence whose real places it marks with 1. The device makes that too.
 * @property trialRanges where the self-test's values lie, for a model that cannot take the usual ones.
 */
@Serializable
internal data class Feature(
    override val shape: List<Int>,
    override val dtype: DType = DType.F32,
    val columns: List<String>? = null,
    val limit: Long? = null,
    val trialRanges: List<List<Double>>? = null,
    override val pad: Double? = null,
    override val length: String? = null,
    val lengthOf: String? = null,
    val maskOf: String? = null,
    val encoding: Encoding? = null,
) : Stored {
    init {
        require(trialRanges?.run { isNotEmpty() && all { it.size == 2 } } != false) { "trial_ranges should be pairs" }
        requireOfModel(dtype, shape)
        require(pad == null || shape.isNotEmpty()) { "a sequence should have a longest length" }
    }

    val madeFrom: String? get() = lengthOf ?: maskOf

    /** One step of a sequence. */
    val step: Feature get() = copy(shape = shape.drop(1), pad = null)
}

/**
 * One label as a device stores it.
 *
 * @property classAxis the axis of a batch along which the classes lie.
 * @property trialRange where the self-test's labels lie, for a loss that cannot take the usual ones.
 * @property classes the text of each class number.
 */
@Serializable
internal data class Label(
    override val shape: List<Int>,
    override val dtype: DType,
    val kind: Kind,
    val classCount: Int? = null,
    val classAxis: Int = 1,
    val ignoreIndex: Long? = null,
    val threshold: Double = 0.5,
    val shift: Int = 0,
    val trialRange: List<Double>? = null,
    val classes: List<String>? = null,
    val columns: List<String>? = null,
    override val pad: Double? = null,
    override val length: String? = null,
) : Stored {
    /** One step of a sequence. */
    val step: Label get() = copy(shape = shape.drop(1), classAxis = classAxis - classAxis.coerceIn(0, 1), pad = null)

    init {
        requireOfModel(dtype, shape)
        require(pad == null || shape.isNotEmpty()) { "a sequence should have a longest length" }
        require(shift in 0..1) { "a label's shift should be 0 or 1" }
        require(trialRange == null || trialRange.size == 2) { "a label's trial_range should be two numbers" }
    }

    @Serializable
    enum class Kind {
        @SerialName("index")
        INDEX,

        @SerialName("distribution")
        DISTRIBUTION,

        @SerialName("binary")
        BINARY,

        @SerialName("value")
        VALUE,
    }
}

/**
 * One tensor of the model. A [local] one changes as its kind does, but each device keeps its own.
 *
 * @property byRow whether it is an embedding table, of which only the rows that have changed need travel.
 * @property storedAs the narrow type of a frozen one that is stored in parts, which only the programs read.
 */
@Serializable
internal data class Weight(
    val name: String,
    val shape: List<Int>,
    val dtype: DType,
    val kind: Kind,
    val aliases: List<String> = emptyList(),
    val nonNegative: Boolean = false,
    val local: Boolean = false,
    val byRow: Boolean = false,
    val storedAs: String? = null,
    val group: Int? = null,
) {
    init {
        requireOfModel(dtype, shape)
        require(storedAs == null || kind == Kind.FROZEN) { "only a frozen weight may be stored narrow" }
        require(kind != Kind.SHARED || dtype == DType.F32) { "a shared weight should be float32" }
    }

    val bytes: Long get() = checkNotNull(dtype.bytesFor(shape)).toLong()

    val isDownloaded: Boolean get() = kind != Kind.FROZEN && !local

    val isUploaded: Boolean get() = isDownloaded && dtype == DType.F32

    @Serializable
    enum class Kind {
        @SerialName("shared")
        SHARED,

        @SerialName("buffer")
        BUFFER,

        @SerialName("frozen")
        FROZEN,
    }
}

/** A score that devices report. It is the app's own `Metric.TYPE` if the `score` program has no total of its name. */
@Serializable
internal data class MetricSpec(val type: String, val name: String, val args: JsonObject = JsonObject(emptyMap()))

/** What decides whether an example is held back. */
@Serializable
internal enum class HoldoutRule {
    @SerialName("row")
    ROW,

    @SerialName("content")
    CONTENT,

    @SerialName("time")
    TIME,
}

internal fun requireOfModel(dtype: DType, shape: List<Int>) {
    require(dtype == DType.F32 || dtype == DType.I64 || dtype == DType.BOOL) { "a model's tensor is ${dtype.label}" }
    require(dtype.bytesFor(shape) != null) { "no tensor can have the shape ${shape.take(8)}" }
}
