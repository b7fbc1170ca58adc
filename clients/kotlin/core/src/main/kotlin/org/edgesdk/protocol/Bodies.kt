package org.edgesdk.protocol

import okhttp3.MediaType.Companion.toMediaType
import okhttp3.RequestBody
import okhttp3.RequestBody.Companion.asRequestBody
import okhttp3.RequestBody.Companion.toRequestBody
import okio.BufferedSink
import org.edgesdk.util.StrictJson
import org.edgesdk.util.writeFully
import java.io.File
import java.nio.ByteBuffer

internal val JSON_TYPE = "application/json".toMediaType()
private val BINARY_TYPE = "application/octet-stream".toMediaType()

internal inline fun <reified T> jsonBody(message: T): RequestBody =
    StrictJson.encodeToString(message).encodeToByteArray().toRequestBody(JSON_TYPE)

/** Returns a body that streams the remaining [bytes], a block at a time. */
internal fun binaryBody(bytes: ByteBuffer): RequestBody = object : RequestBody() {
    override fun contentType() = BINARY_TYPE

    override fun contentLength() = bytes.remaining().toLong()

    override fun writeTo(sink: BufferedSink) = sink.writeFully(bytes)
}

/** Returns a body that streams a [file]. */
internal fun binaryBody(file: File): RequestBody = file.asRequestBody(BINARY_TYPE)
