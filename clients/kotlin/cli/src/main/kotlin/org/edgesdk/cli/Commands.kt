package org.edgesdk.cli

import com.github.ajalt.clikt.core.Context
import com.github.ajalt.clikt.core.CoreCliktCommand
import com.github.ajalt.clikt.core.ProgramResult
import com.github.ajalt.clikt.parameters.arguments.argument
import com.github.ajalt.clikt.parameters.options.convert
import com.github.ajalt.clikt.parameters.options.flag
import com.github.ajalt.clikt.parameters.options.multiple
import com.github.ajalt.clikt.parameters.options.option
import com.github.ajalt.clikt.parameters.options.required
import com.github.ajalt.clikt.parameters.types.int
import kotlinx.coroutines.runBlocking
import kotlinx.serialization.json.JsonNull
import kotlinx.serialization.json.buildJsonObject
import kotlinx.serialization.json.put
import kotlinx.serialization.json.putJsonObject
import org.edgesdk.ConfigException
import org.edgesdk.Device
import org.edgesdk.DeviceOptions
import org.edgesdk.DeviceStatus
import org.edgesdk.PrivacyPolicy
import org.edgesdk.PrivacySpent
import org.edgesdk.Stop
import org.edgesdk.StorageException
import java.io.File
import java.io.IOException
import java.nio.file.Files
import java.nio.file.StandardCopyOption.ATOMIC_MOVE
import java.util.Locale

private const val SIGN_IN_VARIABLE = "EDGE_DEVICE_SIGN_IN_TOKEN"
private const val NOT_A_SIZE = "give a size from 1MB up, such as 400MB, 1.5GB or 512MiB"
private val SIZE = Regex("""([0-9]+(?:\.[0-9]+)?)\s*([a-z]*)""")
private val UNITS = mapOf("" to 1.0, "b" to 1.0, "kb" to 1e3, "mb" to 1e6, "gb" to 1e9, "tb" to 1e12) +
    mapOf("kib" to 1024.0, "mib" to 1_048_576.0, "gib" to 1_073_741_824.0)

internal abstract class DeviceCommand(private val purpose: String) : CoreCliktCommand() {
    private val link by argument(help = "The host's join.txt. The link will do, but it is secret, and shows in ps.")
    protected val state by file("--state", "DIR", "Its credential, privacy ledger and cache. Keep it from job to job.")
        .required()
    private val signInFile by file("--sign-in-token-file", "FILE", "The user's JWT, if not in $SIGN_IN_VARIABLE.")
    protected val asJson by option("--json", help = "Print one JSON object on standard output.").flag()

    override fun help(context: Context) = purpose

    /** The token's file is read only when the device has to enrol, so it may be kept fresh, or deleted afterwards. */
    protected fun open(
        data: File? = null,
        policy: PrivacyPolicy? = null,
        threads: Int? = null,
        maxMemory: Long? = null,
        maxDisk: Long? = null,
    ): Device {
        val options = DeviceOptions(
            policy = policy,
            signInToken = { (signInFile?.smallText() ?: System.getenv(SIGN_IN_VARIABLE))?.trim()?.ifEmpty { null } },
            threads = threads,
            maxMemory = maxMemory,
            maxDisk = maxDisk,
        )
        return Device.open(if ("#" in link || "://" in link) link else File(link).smallText(), state, data, options)
    }

    protected fun file(name: String, metavar: String, help: String) =
        option(name, metavar = metavar, help = help).convert { File(it) }

    protected fun interrupted(message: String = "Interrupted."): Nothing {
        tell(message)
        throw ProgramResult(INTERRUPTED)
    }
}

internal class Run : DeviceCommand("Take part in a job until it is over, or in a population's jobs until stopped.") {
    private val data by file("--data", "FILE", "This device's examples, as safetensors with a row for each.").required()
    private val policy by file("--policy", "FILE", "The least privacy to accept, as JSON. It holds until replaced.")
    private val liftPolicy by option(help = "Forget the stored policy, and accept any job's terms.").flag()
    private val pairs by option("--attribute", metavar = "KEY=VALUE", help = "A fact for a job's eligibility.")
        .multiple()
    private val threads by option(metavar = "N", help = "How many threads to train with. By default the job's number.")
        .int()
    private val maxMemory by size("The memory for a job, as in 400MB. By default what is free.")
    private val maxDisk by size("The disk for a job, as in 1GB. By default what is free.")

    override fun run() = open(data, chosenPolicy(), threads, maxMemory, maxDisk).use { device ->
        device.attributes = attributes()
        val stop = device.untilStopped { run() }
        val status = device.status.value
        val spent = runBlocking { status.jobDelta?.let { device.privacySpent(it) } ?: device.privacySpent() }
        answer(facts(stop, status, spent), sheet(stop, status, spent), asJson)
        if (stop == null) interrupted("Nothing is lost. To carry on, run the same command again.")
    }

    private fun size(help: String) = option(metavar = "SIZE", help = help).convert { text ->
        val (number, unit) = SIZE.matchEntire(text.trim().lowercase())?.destructured ?: fail(NOT_A_SIZE)
        (number.toDouble() * (UNITS[unit] ?: fail(NOT_A_SIZE))).takeIf { it >= 1e6 }?.toLong() ?: fail(NOT_A_SIZE)
    }

    private fun chosenPolicy(): PrivacyPolicy? {
        val file = policy ?: return PrivacyPolicy.ANY_TERMS.takeIf { liftPolicy }
        if (liftPolicy) {
            throw ConfigException("--policy replaces the stored policy, and --lift-policy forgets it; give only one")
        }
        val text = file.smallText()
        return try {
            PrivacyPolicy.parse(text)
        } catch (error: ConfigException) {
            throw ConfigException("$file: ${error.message}")
        }
    }

    private fun attributes(): Map<String, String> = buildMap {
        for (pair in pairs) {
            val (name, value) = pair.split("=", limit = 2).takeIf { it.size == 2 }
                ?: throw ConfigException("--attribute '${pair.take(60)}' has no value; write KEY=VALUE")
            if (put(name, value) != null) throw ConfigException("--attribute gives '${name.take(60)}' twice; keep one")
        }
    }

    private fun facts(stop: Stop.Final?, status: DeviceStatus, spent: PrivacySpent) = buildJsonObject {
        val stopped = when (stop) {
            is Stop.Finished -> "finished"
            Stop.Retired -> "retired"
            else -> "aborted"
        }
        put("stopped", stopped)
        put("device", status.id)
        put("updates", status.updates)
        put("failed", status.failed)
        put("late", status.late)
        put("bytes_up", status.bytesUp)
        put("bytes_down", status.bytesDown)
        if (status.jobDelta == null) {
            put("privacy", JsonNull)
        } else {
            putJsonObject("privacy") {
                put("epsilon", spent.epsilon.takeIf { it.isFinite() })
                put("delta", spent.delta)
            }
        }
        put("privacy_scope", status.jobDelta?.let { spent.scope })
        put("unprotected", spent.unprotected)
        put("last_failure", status.lastFailure)
        put("job_failed", stop == Stop.Finished(hasFailed = true))
        put("why_idle", status.idleText)
    }

    private fun sheet(stop: Stop.Final?, status: DeviceStatus, spent: PrivacySpent): Map<String, String?> {
        val ending = when (stop) {
            Stop.Finished(hasFailed = true) -> "the job has failed, and its operator has the cause"
            is Stop.Finished -> "the job is over"
            Stop.Retired -> "retired, since its privacy terms allow no more tasks"
            Stop.Left, null -> "interrupted"
        }
        val (epsilon, delta, scope, unprotected) = spent
        val answers = if (unprotected == 1L) "answer" else "answers"
        val privacy = when {
            unprotected > 0 -> format("no bound: this state folder has made %,d $answers with no ε", unprotected)
            status.jobDelta != null -> format("ε = %.3g spent in all, at δ = %.1g, $scope", epsilon, delta)
            else -> null
        }
        return mapOf(
            "Device" to "${status.id ?: "not enrolled"}: $ending",
            "Updates" to format("%,d accepted, %,d failed, %,d too late", status.updates, status.failed, status.late),
            "Not training" to status.idleText,
            "Last task" to status.lastFailure?.let { "failed: $it" },
            "Traffic" to format("%,d bytes down, %,d up", status.bytesDown, status.bytesUp),
            "Privacy" to privacy,
        )
    }

    private val DeviceStatus.idleText: String?
        get() = whyIdle.entries.joinToString("; ") { (job, reason) -> "job $job: $reason" }.ifEmpty { null }

    private fun format(pattern: String, vararg values: Any) = pattern.format(Locale.ROOT, *values)
}

internal class Model :
    DeviceCommand("Write the model that is promoted to this device, verified, or the kept one if the host is away.") {
    private val out by option("--out", "-o", metavar = "FILE.onnx", help = "Where to write the model.").required()

    override fun run() = open().use { device ->
        if (!out.endsWith(".onnx", ignoreCase = true)) {
            throw ConfigException("the model is an ONNX file, so --out should end in .onnx, which $out does not")
        }
        val model = device.untilStopped {
            promotedModel() ?: throw ConfigException(
                "no model is promoted to this device; its operator can publish one with " +
                    "`edge-sdk admin HOST promote VERSION --job ID`",
            )
        } ?: interrupted()
        write(model.file)
        val facts = buildJsonObject {
            put("path", out)
            put("job", model.job)
            put("name", model.name)
            put("version", model.version)
            put("is_current", model.isCurrent)
        }
        val sheet = mapOf("Model" to "${model.name}, version ${model.version} of job ${model.job}", "Wrote" to out)
        answer(facts, sheet, asJson)
    }

    private fun write(model: File) {
        val draft = File("$out.part")
        try {
            Files.move(model.copyTo(draft, overwrite = true).toPath(), File(out).toPath(), ATOMIC_MOVE)
        } catch (error: IOException) {
            draft.delete()
            throw StorageException("cannot write $out: ${error.message}; name a file that is writable", error)
        }
    }
}

internal class Leave : DeviceCommand("Leave a job or a population, and erase all of it but the privacy spent.") {
    override fun run() = open().use { device ->
        if (!state.resolve("state.json").exists()) {
            throw ConfigException("$state is not a device's state folder, so it has joined nothing; check the path")
        }
        val (isHeard, keepsId) = device.untilStopped { leave() } ?: interrupted()
        val facts = buildJsonObject {
            put("is_heard", isHeard)
            put("keeps_id", keepsId)
        }
        val unheard = "could not be told, so it waits out any task that this device had"
        val id = if (keepsId) ", and the id, so that it cannot come back as a new device" else ""
        val host = if (isHeard) "knows that this device has left" else unheard
        answer(facts, mapOf("Host" to host, "Kept" to "the privacy ledger$id"), asJson)
    }
}

/** Returns the text of a file of up to 1 MiB, which an editor may have saved with a byte order mark or as UTF-16. */
private fun File.smallText(): String {
    if (!isFile || length() > 1 shl 20) throw ConfigException("$this is not a file of up to 1 MiB; check the path")
    val bytes = try {
        readBytes()
    } catch (error: IOException) {
        throw ConfigException("cannot read ${error.message}; check its permissions")
    }
    val isUtf16 = bytes.take(2).toSet() == setOf(0xFF.toByte(), 0xFE.toByte())
    return bytes.toString(if (isUtf16) Charsets.UTF_16 else Charsets.UTF_8).removePrefix("\uFEFF")
}
