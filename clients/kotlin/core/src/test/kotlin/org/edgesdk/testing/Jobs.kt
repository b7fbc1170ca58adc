package org.edgesdk.testing

import kotlinx.coroutines.runBlocking
import kotlinx.serialization.json.Json
import kotlinx.serialization.json.JsonElement
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.json.JsonPrimitive
import kotlinx.serialization.json.jsonObject
import org.bouncycastle.crypto.params.Ed25519PrivateKeyParameters
import org.bouncycastle.math.ec.rfc8032.Ed25519
import org.edgesdk.Batch
import org.edgesdk.Tensor
import org.edgesdk.bundle.Bundle
import org.edgesdk.bundle.Signers
import org.edgesdk.data.Examples
import org.edgesdk.engine.VersionBuffer
import org.edgesdk.pipeline.Answer
import org.edgesdk.pipeline.Pipeline
import org.edgesdk.privacy.Ledger
import org.edgesdk.protocol.Task
import org.edgesdk.tensor.Safetensors
import org.edgesdk.util.sha256
import java.io.File
import java.util.zip.ZipEntry
import java.util.zip.ZipFile
import java.util.zip.ZipOutputStream

/** The key that signs the vectors' bundles. */
private val KEY = Ed25519PrivateKeyParameters(ByteArray(32) { it.toByte() })

internal val vectorSigners = Signers(KEY.generatePublicKey().encoded.sha256())

fun fileOf(content: ByteArray): File = File.createTempFile("edge-sdk-", "").apply {
    deleteOnExit()
    writeBytes(content)
}

fun fileOf(tensors: Map<String, Tensor>): File = fileOf(Safetensors(tensors).toByteArray())

fun filesOf(bundle: String): Map<String, ByteArray> = ZipFile(vectorFile("bundles/$bundle.edge")).use { zip ->
    zip.entries().asSequence().associate { it.name to zip.getInputStream(it).readBytes() }
}

fun zipOf(files: Map<String, ByteArray>): File = fileOf(ByteArray(0)).apply {
    ZipOutputStream(outputStream()).use { zip ->
        for ((name, content) in files) zip.apply { putNextEntry(ZipEntry(name)) }.write(content)
    }
}

internal fun bundleAt(path: String): Bundle = Bundle.open(vectorFile(path), vectorSigners)

internal val Bundle.startingWeights: Map<String, Tensor> get() = startingWeights { VersionBuffer().read(it, it.size) }

/** Returns one of the vectors' bundles with some [keys] of its manifest and some [files] replaced, signed again. */
internal fun bundleOf(name: String, keys: String = "{}", files: Map<String, ByteArray> = emptyMap()): Bundle {
    val all = filesOf(name) + files
    val listed = all - "manifest.json" - "manifest.sig"
    val hashes = JsonObject(listed.mapValues { JsonPrimitive(it.value.sha256()) })
    val fields = jsonOf(all.getValue("manifest.json").decodeToString()) + jsonOf(keys) + ("files" to hashes)
    val text = JsonObject(fields).toString().encodeToByteArray()
    val signature = ByteArray(Ed25519.SIGNATURE_SIZE)
    KEY.sign(Ed25519.Algorithm.Ed25519, null, text, 0, text.size, signature, 0)
    return Bundle.open(zipOf(listed + ("manifest.json" to text) + ("manifest.sig" to signature)), vectorSigners)
}

fun jsonOf(text: String): JsonObject = Json.parseToJsonElement(text).jsonObject

fun JsonElement.toBatch(): Batch = Batch(jsonObject.tensors("features"), jsonObject.tensors("labels"))

internal fun Batch.asExamples(test: Examples.Arrays? = null) = Examples.Arrays("the arrays", labels + features, test)

/** Answers one task on a runner of its own. */
internal fun Pipeline.answer(
    task: Task,
    weights: Map<String, Tensor>,
    examples: Examples,
    kept: Map<String, Tensor> = emptyMap(),
    ledger: Ledger = Ledger(),
): Answer = load().use { runBlocking { it.run(task, fileOf(weights), examples, kept, ledger, accepted = 0) } }
