package org.edgesdk.pipeline

import kotlinx.coroutines.currentCoroutineContext
import kotlinx.coroutines.ensureActive
import org.edgesdk.Batch
import org.edgesdk.TaskContext
import org.edgesdk.Tensor
import org.edgesdk.TrainingEvent
import org.edgesdk.bundle.Manifest
import org.edgesdk.bundle.Weight
import org.edgesdk.data.Dataset
import org.edgesdk.engine.Model
import org.edgesdk.engine.Outcome
import org.edgesdk.privacy.Guarantee
import org.edgesdk.privacy.NoisyGradients
import org.edgesdk.protocol.Cause
import org.edgesdk.tensor.elements

/**
 * What training made of the weights. They are in the model's own memory.
 *
 * @property hasLoss whether some step's loss was not 0.
 * @property failure what went wrong, if training carried on in spite of it.
 */
internal class Trained(val weights: Map<String, Tensor>, val hasLoss: Boolean = false, val failure: Failure? = null)

/** The device's half of federated averaging (McMahan et al., 2017), which the paper calls ClientUpdate. */
internal class Training(private val model: Model, private val assembly: Assembly) {
    private val manifest = model.bundle.manifest
    private val trainer = assembly.trainer

    /** It is reused only after a task that ran to its end, since any other may have left examples in its sums. */
    private var spareGradients: NoisyGradients? = null

    /** Trains from [start]. [Model.Training] says what is done to weights of which [isAsRead] holds. */
    suspend fun run(
        start: Map<String, Tensor>,
        isAsRead: Boolean,
        examples: () -> Dataset,
        task: TaskContext,
    ): Trained {
        fire(TrainingEvent.Started, task)
        return when (val guarantee = assembly.guarantee) {
            is Guarantee.DpSgd -> withNoisySteps(guarantee, start, examples, task)
            else -> inEpochs(examples(), model.Training(start, task.learningRate, task.random, isAsRead), task)
        }.also { fire(TrainingEvent.Finished, task) }
    }

    /** A task that had nothing to learn from is a failure, and never an update of zeros. */
    private suspend fun inEpochs(dataset: Dataset, training: Model.Training, task: TaskContext): Trained {
        var hasStepped = false
        var hasTargets = false
        var hasLoss = false
        repeat(trainer.epochs) { epoch ->
            val order = if (trainer.shuffle) dataset.indices.shuffled(task.random) else dataset.indices
            for ((iteration, stored) in dataset.batches(trainer.batchSize, order).withIndex()) {
                currentCoroutineContext().ensureActive()
                val batch = trainer.prepare(stored, task)
                val accumulated = training.accumulated
                val outcome = training.step(batch) ?: continue
                hasStepped = true
                hasTargets = hasTargets || manifest.hasTargets(batch.labels)
                hasLoss = hasLoss || outcome.loss != 0.0
                announce(outcome, batch, epoch, iteration, accumulated, task)
            }
            training.flush()
        }
        if (!hasStepped) throw manifest.tooFewExamples(dataset.size)
        if (!hasTargets) throw noLabels()
        return Trained(training.weights(), hasLoss)
    }

    /** DP-SGD. Nothing that the examples cause may end the task, since the host would see that. */
    private suspend fun withNoisySteps(
        guarantee: Guarantee.DpSgd,
        start: Map<String, Tensor>,
        examples: () -> Dataset,
        task: TaskContext,
    ): Trained {
        var dataset = Dataset.EMPTY
        var failure = failureIn { dataset = examples().also { if (it.size == 0) throw manifest.tooFewExamples(0) } }
        val shapes = manifest.weights.filter { it.kind == Weight.Kind.SHARED }.associate { it.name to it.shape }
        val gradients = spareGradients ?: NoisyGradients(guarantee, shapes, trainer.batchSize)
        spareGradients = null
        val training = model.SplitTraining(start, task.learningRate, task.random)
        var step = 0
        gradients.train(
            dataset.size,
            gradientOf = { row ->
                var gradient = emptyMap<String, Tensor>()
                failureIn {
                    val example = trainer.prepare(dataset.batch(listOf(row)), task)
                    val (outcome, computed) = training.gradient(example)
                    gradient = computed
                    announce(outcome, example, epoch = 0, step, accumulated = 0, task)
                }?.let { failure = failure ?: it }
                gradient
            },
            descend = { mean -> training.descend(mean).also { step++ } },
        )
        spareGradients = gradients
        return Trained(training.weights(), failure = failure)
    }

    private fun announce(
        outcome: Outcome,
        batch: Batch,
        epoch: Int,
        iteration: Int,
        accumulated: Int,
        task: TaskContext,
    ) {
        val seen = trainer.conclude(batch.copy(predictions = outcome.predictions), task)
        fire(TrainingEvent.Stepped(outcome.loss, epoch, iteration, seen, accumulated), task)
    }

    private fun fire(event: TrainingEvent, task: TaskContext) = assembly.handlers.forEach { it.handle(event, task) }
}

/** Whether a batch with these labels gives the loss anything to learn from, as one of a job with none always does. */
internal fun Manifest.hasTargets(given: Map<String, Tensor>): Boolean = labels.isEmpty() ||
    labels.any { (name, label) ->
        val ignored = label.ignoreIndex?.toDouble()
        ignored == null || given.getValue(name).elements.indexOfFirst { it != ignored } != null
    }

internal fun Manifest.tooFewExamples(examples: Int) = Failure(
    Cause.TOO_FEW_EXAMPLES,
    "a training step needs ${train.minBatch} or more examples, and this device has $examples to train on; add some",
)

internal fun noLabels() = Failure(Cause.NO_LABELS, "every label is one that the loss ignores; add labelled examples")
