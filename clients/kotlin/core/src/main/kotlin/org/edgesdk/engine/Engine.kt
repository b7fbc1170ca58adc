package org.edgesdk.engine

import ai.onnxruntime.OnnxTensor
import ai.onnxruntime.OrtEnvironment
import ai.onnxruntime.OrtException
import ai.onnxruntime.OrtLoggingLevel
import ai.onnxruntime.OrtSession
import kotlinx.coroutines.CoroutineStart
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.asCoroutineDispatcher
import kotlinx.coroutines.awaitCancellation
import kotlinx.coroutines.coroutineScope
import kotlinx.coroutines.ensureActive
import kotlinx.coroutines.launch
import kotlinx.coroutines.withContext
import org.edgesdk.ConfigException
import org.edgesdk.DType
import org.edgesdk.PrivacyException
import org.edgesdk.Tensor
import org.edgesdk.bundle.ANY_SIZE
import org.edgesdk.tensor.copyFrom
import java.io.File
import java.util.concurrent.LinkedBlockingQueue
import java.util.concurrent.ThreadPoolExecutor
import java.util.concurrent.TimeUnit.MINUTES

/** The stock ONNX Runtime, on the processor alone. It runs one call at a time, on up to so many threads. */
internal class Engine(threads: Int = 1) {
    val threads: Int = minOf(threads, Runtime.getRuntime().availableProcessors())

    /** One thread, which ends when it is idle. `malloc` keeps a pool for each thread, and many would add up. */
    private val dispatcher = ThreadPoolExecutor(0, 1, 1, MINUTES, LinkedBlockingQueue()) { work ->
        Thread(work, "edge-sdk-engine").apply { isDaemon = true }
    }.asCoroutineDispatcher()

    @Volatile
    private var runOptions: OrtSession.RunOptions? = null

    /**
     * Loads a bundle's program. The runtime would read any file that it names, so one that names any is refused.
     *
     * @param keepsMemory whether the session keeps a run's memory for its next run, which suits a program of one stage.
     */
    fun load(model: ByteArray, keepsMemory: Boolean = true): OrtSession {
        if (FILE_KEY.containsMatchIn(model.toString(Charsets.ISO_8859_1))) {
            throw PrivacyException(
                "a program of the job would read a file of this device's; " +
                    "ask the host's operator to package the job with this release",
            )
        }
        return load { options ->
            options.setCPUArenaAllocator(keepsMemory)
            options.setMemoryPatternOptimization(keepsMemory)
            createSession(model, options)
        }
    }

    fun load(model: File): OrtSession = load { createSession(model.path, it) }

    private fun load(create: OrtEnvironment.(OrtSession.SessionOptions) -> OrtSession): OrtSession {
        val runtime = environment // The options would start the runtime too, but with its telemetry.
        return OrtSession.SessionOptions().use { options ->
            options.setIntraOpNumThreads(threads)
            options.setSessionLogLevel(OrtLoggingLevel.ORT_LOGGING_LEVEL_FATAL) // Its messages can quote the data.
            options.addConfigEntry("session.load_model_format", "ONNX") // It would otherwise guess.
            options.addConfigEntry("session.intra_op.allow_spinning", "0") // Idle threads would drain a battery.
            runtime.create(options)
        }
    }

    /**
     * Runs a session that writes each of the [outputs] straight into its cell, or copies one of unknown shape.
     *
     * It returns the outputs that are [passed] on to another session. They are in the runtime's memory until closed.
     */
    fun run(
        session: OrtSession,
        inputs: Map<String, OnnxTensor>,
        outputs: Map<String, Output>,
        passed: Set<String> = emptySet(),
    ): Map<String, OnnxTensor> {
        val unknown = outputs.filterValues { ANY_SIZE in it.shape }
        val known = (outputs - unknown.keys).mapValues { (_, it) -> it.cell.apply { reserve(it.dtype, it.shape) }.onnx }
        val result = session.run(inputs, unknown.keys + passed, known, runOptions)
        try {
            for ((name, output) in unknown) {
                (result.get(name).get() as OnnxTensor).use { value ->
                    val given = Tensor(output.dtype, value.info.shape.map(Long::toInt), value.byteBuffer)
                    output.cell.reserve(given.dtype, given.shape).copyFrom(given)
                }
            }
            return passed.associateWith { result.get(it).get() as OnnxTensor }
        } catch (error: Throwable) {
            result.close()
            throw error
        }
    }

    /** Where one of a session's outputs goes. */
    class Output(val cell: Cell, val dtype: DType, val shape: List<Int>)

    /** Runs [block] off the caller's thread. Cancelling it stops any [run] at its next operator. */
    suspend fun <T> cancellable(block: suspend () -> T): T = withContext(dispatcher) {
        environment
        OrtSession.RunOptions().use { options ->
            options.logLevel = OrtLoggingLevel.ORT_LOGGING_LEVEL_FATAL
            coroutineScope {
                val watcher = launch(Dispatchers.Unconfined, CoroutineStart.UNDISPATCHED) {
                    try {
                        awaitCancellation()
                    } finally {
                        options.setTerminate(true)
                    }
                }
                runOptions = options
                try {
                    block()
                } catch (error: OrtException) {
                    ensureActive()
                    throw error
                } finally {
                    runOptions = null
                    watcher.cancel()
                }
            }
        }
    }

    companion object {
        /** The engine's name in a manifest and in an enrolment. */
        const val NAME = "onnx"

        /** The key by which an ONNX tensor names its file, after the last byte of its length, which may be padded. */
        private val FILE_KEY = Regex("""[\x00\x08]location""")

        /** The process's one runtime. Take it from here, or it starts with its telemetry on. */
        val environment: OrtEnvironment by lazy {
            Telemetry.turnOff()
            try {
                OrtEnvironment.getEnvironment().apply { setTelemetry(false) }
            } catch (error: LinkageError) {
                val fix = "add com.microsoft.onnxruntime:onnxruntime-android to the app, or onnxruntime on a JVM"
                throw ConfigException("ONNX Runtime cannot be loaded; $fix", error)
            }
        }
    }
}
