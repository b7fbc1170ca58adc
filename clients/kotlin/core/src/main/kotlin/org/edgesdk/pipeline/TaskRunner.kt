package org.edgesdk.pipeline

import kotlinx.coroutines.sync.Mutex
import kotlinx.coroutines.sync.withLock
import org.edgesdk.BundleException
import org.edgesdk.DType
import org.edgesdk.EdgeException
import org.edgesdk.HostException
import org.edgesdk.Payload
import org.edgesdk.TaskContext
import org.edgesdk.Tensor
import org.edgesdk.bundle.Weight
import org.edgesdk.compression.Codec
import org.edgesdk.compression.ErrorFeedback
import org.edgesdk.data.Dataset
import org.edgesdk.data.Examples
import org.edgesdk.data.Fitter
import org.edgesdk.engine.Engine
import org.edgesdk.engine.Model
import org.edgesdk.engine.SelfTest
import org.edgesdk.privacy.Guarantee
import org.edgesdk.privacy.Ledger
import org.edgesdk.privacy.PrivateScores
import org.edgesdk.privacy.SecretRandom
import org.edgesdk.privacy.norm
import org.edgesdk.protocol.Cause
import org.edgesdk.protocol.Report
import org.edgesdk.protocol.Report.Outcome
import org.edgesdk.protocol.Task
import org.edgesdk.tensor.FLOAT_BLOCK
import org.edgesdk.tensor.copyFrom
import org.edgesdk.tensor.forEachBlock
import org.edgesdk.tensor.isFinite
import org.edgesdk.util.Content
import org.edgesdk.util.MalformedException
import org.edgesdk.util.storing
import java.io.Closeable
import java.io.File
import kotlin.math.sqrt
import kotlin.random.Random

/**
 * All that a client must store of a task, in one atomic write, before it sends any of it.
 *
 * @property tensors the update as the job encodes it, or an evaluation's totals. The next task reuses their memory.
 * @property kept the tensors to give the job's next task. It is the very map that was given if none has changed.
 * @property failure what went wrong, for the app alone. Under privacy the report shows no trace of it.
 */
internal data class Answer(
    val report: Report,
    val tensors: Map<String, Tensor>,
    val ledger: Ledger,
    val kept: Map<String, Tensor>,
    val failure: Failure? = null,
)

/**
 * Takes one task at a time from the host's weights to the answer, in memory that every task reuses.
 *
 * ```
 * budget → in filters → training → error feedback → out filters → clipping and noise → gate → encoding
 * ```
 *
 * A fault in a component or in the data is reported, and never thrown. Cancelling a task stops it within a batch, and
 * leaves nothing to store.
 */
internal class TaskRunner(private val pipeline: Pipeline, private val engine: Engine) : Closeable {
    private val bundle = pipeline.bundle
    private val manifest = bundle.manifest
    private val hasNoisySteps = manifest.privacy is Guarantee.DpSgd
    private val trainingPrograms = manifest.split?.takeIf { hasNoisySteps }?.run { listOf(gradient, descend) }
        ?: listOfNotNull(manifest.train.takeIf { pipeline.assembly.tally == null })

    private val model = Model(bundle, engine)
    private val training = Training(model, pipeline.assembly)
    private val evaluation = Evaluation(model, pipeline.assembly.evaluator, pipeline.ownMetrics)
    private val release = Release(pipeline)
    private val codec = manifest.weights.filter(Weight::isDownloaded).partition { it.kind == Weight.Kind.SHARED }
        .let { (shared, buffers) ->
            val layouts = buffers.associate { it.name to (it.dtype to it.shape) }
            val tables = shared.filter(Weight::byRow).mapTo(HashSet(), Weight::name)
            Codec(manifest.compression, shared.associate { it.name to it.shape }, layouts, tables)
        }

    private val turn = Mutex()
    private val inFilters = pipeline.components.firstFilters + pipeline.assembly.inFilters
    private val fitter = Fitter(manifest)
    private var latestHoldout: Holdout? = null

    // DP-SGD bounds one example's part in a step only if all else in that step has had its noise. What another bundle
    // left behind may have had none, and the host chooses the bundle.
    private val locals = Shelf(if (hasNoisySteps) "noised_local" else "local")
    private val residuals = Shelf(if (hasNoisySteps) "noised_residual" else "residual")
    private val notes = Shelf("holdout")

    init {
        runCatching { model.holdOnly(trainingPrograms) }.onFailure { model.close() }.getOrThrow()
    }

    /** Throws a [BundleException] unless the programs give PyTorch's answers on this runtime and this processor. */
    suspend fun selfTest(): Unit = inTurn {
        var fault: String? = null
        val error = failureIn { fault = SelfTest.faultOf(model) }
        model.holdOnly(trainingPrograms)
        (error?.cause as? BundleException)?.let { throw it }
        val problem = fault ?: error?.message ?: return@inTurn
        val fix = "update ONNX Runtime, or tell the host's operator"
        throw BundleException("${bundle.file} fails its self-test on this device: $problem; $fix", error?.cause)
    }

    /** Returns whether to ask for a task. It throws an [EdgeException] for a damaged store or an unusable attribute. */
    suspend fun readiness(examples: Examples, attributes: Map<String, Any?> = emptyMap()): Readiness =
        inTurn { pipeline.readiness(attributes) { holdoutOf(examples) } }

    /**
     * Answers a [task].
     *
     * @param kept the tensors that the job's last answer left.
     * @param accepted how many of this device's updates the job's host has accepted.
     * @throws HostException if the [weightsFile] does not hold the job's weights.
     */
    suspend fun run(
        task: Task,
        weightsFile: File,
        examples: Examples,
        kept: Map<String, Tensor>,
        ledger: Ledger,
        accepted: Int,
    ): Answer = inTurn {
        val isEvaluation = task.kind == Task.Kind.EVALUATE
        // Totals have no noise, and a host that chooses the weights could read the data off them.
        val charged = pipeline.charge(ledger, accepted)
            ?.takeIf { !isEvaluation || (pipeline.isOpen && manifest.score != null) }
            ?: return@inTurn Answer(Report(task.ticket, Outcome.DECLINED), emptyMap(), ledger, kept)
        // One more example would shift the others' dropout and augmentation, which only secret draws can hide.
        val random = if (hasNoisySteps) SecretRandom() else Random(Random.nextLong())
        val context = TaskContext(isEvaluation, task.version, task.lr, random)
        storing(weightsFile) { Content.OnDisk(weightsFile) }.use { content ->
            val attempt = Attempt(task.ticket, context, storing(weightsFile) { read(content) }, examples, kept, charged)
            if (isEvaluation) attempt.evaluate() else attempt.train()
        }
    }

    override fun close() = model.close()

    private suspend fun <T> inTurn(block: suspend () -> T): T = turn.withLock { engine.cancellable(block) }

    private fun holdoutOf(examples: Examples): Holdout {
        val fitted = fitter.fit(examples)
        return latestHoldout?.takeIf { it.examples === fitted }
            ?: Holdout(fitted, manifest.holdout ?: 0.0, manifest.holdoutBy, hasNoisySteps).also { latestHoldout = it }
    }

    /** Returns a version's weights, in memory where its update is then made. */
    private fun read(content: Content): Map<String, Tensor> = try {
        codec.decode(model.read(content))
    } catch (error: MalformedException) {
        throw HostException("the host sent weights that are not the job's: ${error.message}; tell its operator")
    }

    private inner class Attempt(
        val ticket: String,
        val task: TaskContext,
        val weights: Map<String, Tensor>,
        val examples: Examples,
        val kept: Map<String, Tensor>,
        val charged: Ledger,
    ) {
        suspend fun train(): Answer {
            val uploaded = manifest.weights.filter(Weight::isUploaded).associate {
                it.name to weights.getValue(it.name)
            }
            val scores = manifest.privateScores?.let { PrivateScores.NAME to Tensor.zeros(DType.F32, listOf(it.size)) }
            val update = Payload(Payload.Kind.UPDATE, uploaded + listOfNotNull(scores))
            var next = kept
            var feedback: ErrorFeedback? = null
            var survived: Failure? = null
            val (report, failure) = release.run(ticket, update, task) {
                fun dataset() = holdoutOf(examples).run {
                    next = notes.replace(next, afterTraining(notes.of(kept)))
                    train(notes.of(kept)).also { update.examples = it.size }
                }
                val start = receive()
                pipeline.assembly.tally?.let { tally ->
                    uploaded.values.single().copyFrom(tally.count(dataset()))
                    return@run
                }
                if (pipeline.mayScore) scores?.second?.copyFrom(privateScores(start))
                val trained = training.run(start, isAsRead = inFilters.isEmpty(), ::dataset, task)
                for ((name, tensor) in uploaded) tensor.becomeChangeTo(trained.weights.getValue(name))
                if (trained.hasLoss) requireGradient(uploaded)
                // Local tensors that have diverged would spoil every later task.
                val local = trained.weights.filterKeys { it in bundle.local }
                if (local.values.all { it.isFinite() }) next = locals.replace(next, local.mapValues { it.value.copy() })
                feedback = codec.feedBack(uploaded, residuals.of(kept))
                survived = trained.failure
            }
            if (report.outcome != Outcome.DONE) return Answer(report, emptyMap(), charged, kept, failure)
            val sent = codec.encode(update.tensors)
            feedback?.let { next = residuals.replace(next, it.residual(sent, pipeline.tightestClip)) }
            return Answer(report, sent, charged, next, survived ?: failure)
        }

        suspend fun evaluate(): Answer {
            val totals = Payload(Payload.Kind.TOTALS, evaluation.zeros())
            val (report, failure) = release.run(ticket, totals, task) {
                val dataset = holdoutOf(examples).test(notes.of(kept))
                evaluation.addTo(totals.tensors, receive(), dataset, task)
                totals.examples = dataset.size
            }
            return Answer(report, if (failure == null) totals.tensors else emptyMap(), charged, kept, failure)
        }

        /** Scores the weights that training starts from. A failure can depend on the data, so it only gives zeros. */
        private suspend fun privateScores(start: Map<String, Tensor>): Tensor {
            val terms = checkNotNull(manifest.privateScores)
            val scoring = TaskContext(isEvaluation = true, task.version, task.learningRate, task.random)
            var held = Dataset.EMPTY
            failureIn { held = holdoutOf(examples).test(notes.of(kept)) }

            suspend fun vectorOf(dataset: Dataset): List<Double> {
                val totals = evaluation.zeros()
                val failure = failureIn { evaluation.addTo(totals, start, dataset, scoring) }
                return terms.vector(totals, if (failure == null) dataset.size else 0)
            }

            (manifest.privacy as? Guarantee.DpSgd)?.let { guarantee ->
                return Tensor.of(terms.noisedSum(held.indices.map { vectorOf(held.select(listOf(it))) }, guarantee))
            }
            val scale = release.roomIn(checkNotNull(pipeline.tightestClip)) * sqrt(terms.share)
            return Tensor.of(vectorOf(held).map { (it * scale).toFloat() }.toFloatArray())
        }

        /** Returns the host's weights after the in filters, with the local tensors, which no filter sees. */
        private fun receive(): Map<String, Tensor> {
            val payload = Payload(Payload.Kind.WEIGHTS, weights)
            inFilters.forEach { it.filter(payload, task) }
            val stored = locals.of(kept)
            return weights + bundle.local.mapValues { (name, first) ->
                stored[name]?.takeIf { it.dtype == first.dtype && it.shape == first.shape } ?: first
            }
        }

        /** Only the first round is judged, since a model that has converged also moves no weight. */
        private fun requireGradient(update: Map<String, Tensor>) {
            val parameters = manifest.weights.filter { it.kind == Weight.Kind.SHARED }
            if (task.version != 0L || task.learningRate == 0.0 || parameters.any(Weight::local)) return
            if (parameters.map { update.getValue(it.name) }.norm() != 0.0) return
            throw Failure(Cause.NO_GRADIENT, "no gradient moved any weight; look in the model for a step that has none")
        }
    }
}

/** The tensors that one [owner] has among those that a device keeps from task to task. */
private class Shelf(owner: String) {
    private val prefix = "$owner/"

    fun of(kept: Map<String, Tensor>) = kept.filterKeys {
        it.startsWith(prefix)
    }.mapKeys { it.key.removePrefix(prefix) }

    fun replace(kept: Map<String, Tensor>, own: Map<String, Tensor>): Map<String, Tensor> =
        if (own == of(kept)) kept else kept.filterKeys { !it.startsWith(prefix) } + own.mapKeys { prefix + it.key }
}

/** Replaces these weights with the [trained] ones minus them. */
private fun Tensor.becomeChangeTo(trained: Tensor) {
    val (input, output) = listOf(trained.floats, floats)
    val new = FloatArray(minOf(size, FLOAT_BLOCK))
    forEachBlock { _, old, count ->
        input.get(new, 0, count)
        for (at in 0..<count) new[at] -= old[at]
        output.put(new, 0, count)
    }
}
