package org.edgesdk

import kotlinx.coroutines.CancellationException
import kotlinx.coroutines.CoroutineScope
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.Job
import kotlinx.coroutines.NonCancellable
import kotlinx.coroutines.SupervisorJob
import kotlinx.coroutines.async
import kotlinx.coroutines.cancel
import kotlinx.coroutines.cancelAndJoin
import kotlinx.coroutines.cancelChildren
import kotlinx.coroutines.currentCoroutineContext
import kotlinx.coroutines.ensureActive
import kotlinx.coroutines.flow.SharedFlow
import kotlinx.coroutines.flow.StateFlow
import kotlinx.coroutines.flow.asSharedFlow
import kotlinx.coroutines.flow.asStateFlow
import kotlinx.coroutines.flow.catch
import kotlinx.coroutines.flow.launchIn
import kotlinx.coroutines.flow.onEach
import kotlinx.coroutines.isActive
import kotlinx.coroutines.job
import kotlinx.coroutines.sync.Mutex
import kotlinx.coroutines.sync.withLock
import kotlinx.coroutines.withContext
import org.edgesdk.client.Follower
import org.edgesdk.client.JobLoop
import org.edgesdk.client.Loop
import org.edgesdk.client.Member
import org.edgesdk.client.ModelKeeper
import org.edgesdk.client.Monitor
import org.edgesdk.client.Population
import org.edgesdk.client.Predictor
import org.edgesdk.client.StateFolder
import org.edgesdk.client.Trainee
import org.edgesdk.client.availableMemory
import org.edgesdk.client.drive
import org.edgesdk.privacy.Limits
import org.edgesdk.protocol.JoinLink
import org.edgesdk.protocol.Transport
import java.io.Closeable
import java.io.File
import kotlin.time.Duration
import kotlin.time.Duration.Companion.seconds

/**
 * One device in the population, or the single job, that a join link names.
 *
 * ```
 * val device = Device.open(link, folder, ExampleSchema { floats("window", 50, 3); text("activity") })
 * device.examples.add(Example { put("window", readings, 50, 3); put("activity", "walk") })
 * device.train() // From a background job.
 * device.predict(Example { put("window", readings, 50, 3) })?.className
 * ```
 *
 * Every call is safe on the main thread, may overlap any other, and fails only with an [EdgeException]. Cancelling a
 * call, or killing the process, loses at most the task in hand. The folder is locked from the first call until [close],
 * so keep one device for it, in one process.
 */
public class Device private constructor(
    private val link: JoinLink,
    private val folder: File,
    private val store: ExampleStore?,
    private val data: File?,
    private val options: DeviceOptions,
) : Closeable {
    private val monitor = Monitor()
    private val scope = CoroutineScope(SupervisorJob() + Dispatchers.Default)
    private val trainings = SupervisorJob(scope.coroutineContext.job)
    private val trainingTurn = Mutex()
    private val modelTurn = Mutex()
    private val lock = Any()
    private var parts: Parts? = null
    private var loop: Loop? = null

    /** What the device is doing, and what it has done since it was opened. */
    public val status: StateFlow<DeviceStatus> = monitor.status.asStateFlow()

    /** Lines for the app's log, as they arise. */
    public val notices: SharedFlow<Notice> = monitor.notices.asSharedFlow()

    /**
     * The facts on which a job's eligibility is tested before each check-in. They never leave the device.
     *
     * Each is text, a finite number, a boolean, a `Locale` or null.
     */
    @Volatile
    public var attributes: Map<String, Any?> = emptyMap()
        set(value) {
            field = value.toMap()
        }

    /** Returns how many more bytes the system could give the process, or null if it does not say. */
    @Volatile
    public var freeMemory: () -> Long? = ::availableMemory

    /** The examples that it trains on. Clearing them also erases the unsent updates and local tensors made of them. */
    public val examples: ExampleStore by lazy {
        val store = store ?: throw ConfigException("this device has no example store; open it with an ExampleSchema")
        store.generations
            .onEach { generation -> parts().folder.update { clearedBefore(generation) } }
            .catch { monitor.warn(it.message.orEmpty()) } // Training looks too, before anything is sent.
            .launchIn(scope)
        store
    }

    /**
     * Trains while there is work, and returns why it stopped and when to come back. This is the call for a scheduler.
     *
     * It stops within a batch when it is cancelled. While one call trains, another waits for its turn.
     *
     * @param patience how long to wait for the next task, or for the host. A secure sum gets five minutes more.
     */
    public suspend fun train(patience: Duration = 30.seconds): Stop = within(trainings, ifStopped = { Stop.Left }) {
        trainingTurn.withLock {
            val loop = parts().run {
                member.join(options.policy)
                loop ?: newLoop().also { loop = it }
            }
            loop.use { it.drive(patience, monitor) }
        }
    }

    /** Trains until the job is over, or the call is cancelled. A population has no end. */
    public suspend fun run(): Stop.Final = train(Duration.INFINITE) as Stop.Final

    /**
     * Returns the model that the population's operator has promoted to this device, verified, or null if there is none.
     *
     * If the host is away or offers a bad model, it is the one that was kept, and having none is then a failure.
     *
     * @param refresh whether to ask the host. Training does so too.
     */
    public suspend fun promotedModel(refresh: Boolean = true): InferenceModel? = withModel {
        if (!refresh) return@withModel models.kept()
        modelTurn.withLock {
            member.join(options.policy)
            models.newest()
        }
    }

    /**
     * Runs the promoted model that is kept, or returns null if none is yet. It needs no host.
     *
     * The [example] has the model's inputs as they are stored, since the job's transforms are part of the model.
     *
     * @throws DataException if an input is missing or does not fit.
     */
    public suspend fun predict(example: Example): Prediction? = withModel { predictor.predict(example) }

    /** Returns the privacy that has been spent in this folder, over all jobs, as an ε at [delta]. */
    public suspend fun privacySpent(delta: Double = 1e-6): PrivacySpent = within {
        if (delta !in Limits.DELTA) throw ConfigException("delta is $delta; give one in ${Limits.DELTA}")
        parts().folder.state.ledger.run { PrivacySpent(epsilon(delta), delta, scope, unprotected) }
    }

    /**
     * Stops any training, tells the host, and erases all of this job or population but the privacy spent.
     *
     * It goes ahead if the host is away. The [examples] stay until they are cleared, and training again joins again.
     */
    public suspend fun leave(): Departure = within {
        trainings.cancelChildren()
        trainingTurn.withLock {
            modelTurn.withLock {
                loop = null
                parts().run { member.leave().also { models.tidy() } }
            }
        }
    }

    /** Stops any call that is under way, and frees the folder. */
    override fun close() {
        scope.cancel()
        store?.close()
        synchronized(lock) { parts?.folder?.close() }
    }

    private suspend fun <T> withModel(block: suspend Parts.() -> T): T = within {
        if (link.isOfPopulation) return@within parts().block()
        throw ConfigException(
            "that link is a single job's, and only a population has a promoted model; use the link from " +
                "`edge-sdk link`, or take the job's model from its host with `edge-sdk export`",
        )
    }

    /** Runs [block] off the caller's thread, until the caller or the [parent] is cancelled, and waits for its end. */
    private suspend fun <T> within(
        parent: Job = scope.coroutineContext.job,
        ifStopped: () -> T = { throw StateFolder.closed(folder) },
        block: suspend () -> T,
    ): T {
        val work = CoroutineScope(scope.coroutineContext + parent).async { block() }
        return try {
            work.await()
        } catch (_: CancellationException) {
            currentCoroutineContext().ensureActive()
            if (scope.isActive) ifStopped() else throw StateFolder.closed(folder)
        } catch (error: OutOfMemoryError) {
            throw DataException("this device has run out of memory; keep fewer examples, or use a smaller model", error)
        } finally {
            withContext(NonCancellable) { work.cancelAndJoin() }
        }
    }

    private suspend fun parts(): Parts = withContext(Dispatchers.IO) {
        synchronized(lock) {
            if (!scope.isActive) throw StateFolder.closed(folder)
            parts ?: Parts().also { parts = it }
        }
    }

    /** All that needs the disk or the network, and so is made at the first call. */
    private inner class Parts {
        private val transport = Transport(link, options.allowPlainHttp)
        val folder = StateFolder(this@Device.folder)
        val member = Member(folder, transport, monitor)
        private val population = Population(member, options.signInToken)
        val models = ModelKeeper(member, population)
        val predictor = Predictor(models)

        init {
            scope.coroutineContext.job.invokeOnCompletion {
                transport.close()
                predictor.close()
            }
        }

        suspend fun newLoop(): Loop {
            val trainee = Trainee(folder, store, data, options, freeMemory = { freeMemory() }) { attributes }
            trainee.examples() // A wrong path should not have to wait for a job.
            if (link.isOfPopulation) return Follower(member, population, models, trainee)
            return JobLoop(member, link.id, trainee)
        }
    }

    /** Opening a device touches neither the disk nor the network. A link that is not whole is a [ConfigException]. */
    public companion object {
        /**
         * Opens a device that keeps its own [examples].
         *
         * @param folder holds the examples and the privacy spent on them. Keep it from job to job, and out of backups.
         * @param schema the fields of each example.
         */
        public fun open(
            link: String,
            folder: File,
            schema: ExampleSchema,
            options: DeviceOptions = DeviceOptions(),
        ): Device {
            val store = ExampleStore(folder.resolve("examples"), schema, options.maxAge, options.maxExamples)
            return Device(JoinLink.parse(link), folder, store, data = null, options)
        }

        /**
         * Opens a device that has no example store.
         *
         * @param data a safetensors file whose arrays have a row for each example, or null for a device that never
         *   trains. It is read again when it changes.
         */
        public fun open(link: String, folder: File, data: File?, options: DeviceOptions = DeviceOptions()): Device =
            Device(JoinLink.parse(link), folder, store = null, data, options)
    }
}
