package org.edgesdk.cli

import com.github.ajalt.clikt.core.CliktError
import com.github.ajalt.clikt.core.Context
import com.github.ajalt.clikt.core.CoreCliktCommand
import com.github.ajalt.clikt.core.PrintHelpMessage
import com.github.ajalt.clikt.core.ProgramResult
import com.github.ajalt.clikt.core.UsageError
import com.github.ajalt.clikt.core.parse
import com.github.ajalt.clikt.core.subcommands
import com.sun.jna.Function
import com.sun.jna.Platform
import org.edgesdk.EdgeException
import org.edgesdk.HostException
import org.edgesdk.ResourceException
import java.io.IOException
import kotlin.system.exitProcess

private const val NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
private const val MISTAKE = 2
internal const val INTERRUPTED = 130

/** The status `EX_TEMPFAIL`. A supervisor should start the command again, which it should not after a mistake. */
private const val TEMPORARY = 75

private class EdgeDevice : CoreCliktCommand("edge-device") {
    override fun help(context: Context) = "Train on this device's examples, and send a job's host the updates."

    override fun run() {
        turnOffTelemetry()
        tuneMalloc()
        keepHeapSmall()
    }
}

public fun main(arguments: Array<String>) {
    val program = EdgeDevice().subcommands(Run(), Model(), Leave())
    val status = try {
        program.parse(arguments)
        0
    } catch (result: ProgramResult) {
        result.statusCode
    } catch (error: CliktError) {
        val text = program.getFormattedHelp(error).orEmpty()
        val isMistake = error is UsageError || (error is PrintHelpMessage && error.error)
        if (isMistake) text.lines().forEach(::tell) else println(text)
        if (isMistake) MISTAKE else 0
    } catch (error: EdgeException) {
        tell("error: ${error.message}")
        if (error.isTemporary) TEMPORARY else MISTAKE
    }
    exitProcess(status)
}

/** ONNX Runtime reports its use unless a variable forbids that. Where this cannot set it, the core asks the user to. */
private fun turnOffTelemetry() {
    if (!System.getenv(NO_TELEMETRY).isNullOrEmpty() || Platform.isWindows()) return
    val status = Function.getFunction(Platform.C_LIBRARY_NAME, "setenv").invokeInt(arrayOf<Any>(NO_TELEMETRY, "1", 1))
    if (status == 0) System.setProperty(NO_TELEMETRY, "1")
}

private val EdgeException.isTemporary: Boolean
    get() = when (this) {
        is HostException -> isTemporary
        is ResourceException -> true
        else -> "No space left" in (cause as? IOException)?.message.orEmpty()
    }
