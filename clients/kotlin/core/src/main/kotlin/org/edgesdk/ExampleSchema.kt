package org.edgesdk

import org.edgesdk.tensor.Safetensors

/**
 * The fields that each of an app's examples has. A field with no shape is a single value, or `""` for a missing one.
 *
 * ```
 * val schema = ExampleSchema {
 *     floats("window", 50, 3)
 *     floats("pace")
 *     integers("tokens", ExampleSchema.ANY_LENGTH)
 *     text("activity")
 * }
 * ```
 *
 * It is not stored, so a later version of the app may declare another. Earlier examples then stay, and each job takes
 * those that fit it.
 *
 * @throws ConfigException if it has no field, or one that no example could have.
 */
public class ExampleSchema(fields: Builder.() -> Unit) {
    private val kinds: Map<String, Kind> = Builder().apply(fields).kinds.toMap()

    init {
        if (kinds.size !in 1..MAX_FIELDS) {
            throw ConfigException("the schema has ${kinds.size} fields; declare from 1 to $MAX_FIELDS")
        }
    }

    /** Throws a [DataException] that names the first field in which [example] differs. */
    internal fun check(example: Example) {
        val arrays = example.arrays.mapValues { (_, it) ->
            Kind(
                if (it.dtype ==
                    DType.F64
                ) {
                    DType.F32
                } else {
                    it.dtype
                },
                it.shape,
            )
        }
        val found = arrays + example.texts.mapValues { TEXT }
        for (name in found.keys + kinds.keys) {
            val wanted = kinds[name] ?: refuseField(name, "is not in the schema; declare it, or leave it out")
            val kind = found[name] ?: refuseField(name, "is missing; give it as $wanted")
            if (wanted.shape.isEmpty() && example.texts[name] == "") continue
            if (!wanted.admits(kind)) refuseField(name, "is $kind, but the schema has $wanted; correct one of them")
        }
    }

    /** Collects a schema's fields. */
    public class Builder internal constructor() {
        internal val kinds = LinkedHashMap<String, Kind>()

        /** Declares a field of `Float` or `Double` values. */
        public fun floats(name: String, vararg shape: Int): Unit = declare(name, Kind(DType.F32, shape.toList()))

        /** Declares a field of `Int` or `Long` values. */
        public fun integers(name: String, vararg shape: Int): Unit = declare(name, Kind(DType.I64, shape.toList()))

        /** Declares a field of `Boolean` values. */
        public fun booleans(name: String, vararg shape: Int): Unit = declare(name, Kind(DType.BOOL, shape.toList()))

        /** Declares a field that holds one `String`. */
        public fun text(name: String): Unit = declare(name, TEXT)

        private fun declare(name: String, kind: Kind) {
            val problem = when {
                name.length !in 1..200 -> "needs a name of 1 to 200 characters"
                name in kinds || name == Safetensors.METADATA -> "has a name that is taken; rename it"
                kind.fixedSizes.any { it < 1 } -> "has the shape ${kind.shape}; give sizes from 1"
                else -> null
            }
            if (problem != null) throw ConfigException("the schema's field '${name.take(200)}' $problem")
            kinds[name] = kind
        }
    }

    internal data class Kind(val dtype: DType?, val shape: List<Int>) {
        /** The sizes that every example has, which are all but a sequence's length. */
        val fixedSizes: List<Int> get() = if (shape.firstOrNull() == ANY_LENGTH) shape.drop(1) else shape

        fun admits(found: Kind): Boolean = dtype == found.dtype && shape.size == found.shape.size &&
            found.shape.takeLast(fixedSizes.size) == fixedSizes && 0 !in found.shape

        override fun toString(): String = if (dtype == null) "text" else "${dtype.label} $shape"
    }

    public companion object {
        /** The first size of a field that is a sequence, whose examples may have any number of steps from 1. */
        public const val ANY_LENGTH: Int = -1

        private const val MAX_FIELDS = 4096
        private val TEXT = Kind(dtype = null, shape = emptyList())
    }
}
