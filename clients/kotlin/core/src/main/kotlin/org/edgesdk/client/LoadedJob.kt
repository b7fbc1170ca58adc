package org.edgesdk.client

import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.withContext
import org.edgesdk.BundleException
import org.edgesdk.DeviceOptions
import org.edgesdk.PrivacyException
import org.edgesdk.Resource
import org.edgesdk.bundle.Bundle
import org.edgesdk.engine.MAX_HEADER_BYTES
import org.edgesdk.pipeline.Pipeline
import org.edgesdk.pipeline.TaskRunner
import org.edgesdk.protocol.Blob
import org.edgesdk.protocol.BundleParts
import org.edgesdk.protocol.EnrolmentResponse
import org.edgesdk.protocol.JobClient
import org.edgesdk.secagg.SecureSum
import java.io.Closeable
import java.io.File

/** A job's bundle, verified and within the device's privacy terms. Its large files wait until they are needed. */
internal class LoadedJob private constructor(
    private val member: Member,
    private val source: JobClient,
    private val parts: BundleParts,
    val pipeline: Pipeline,
) : Closeable {
    private val bundle = pipeline.bundle
    val manifest = bundle.manifest
    private var runner: TaskRunner? = null

    /** Begins a secure sum, or is null if the job has none. */
    val newSum: SumFactory? = manifest.privacy?.takeIf { it.secureAggregation != null }?.let { guarantee ->
        { context, update -> SecureSum(guarantee, context, update, manifest.unclipped) }
    }

    /** No file of the job's tensors is larger than all of them and a header. */
    private val mostBytes = manifest.weights.sumOf { it.bytes } + MAX_HEADER_BYTES

    /**
     * Returns the job's programs, once the detached files are here and the self-test has passed.
     *
     * It first throws a `ResourceException` if the device lacks the memory or the disk.
     */
    suspend fun runner(trainee: Trainee): TaskRunner = runner ?: run {
        val options = trainee.options
        val twice = 2 * manifest.versionBytes // The weights before a task, and after it.
        val found = withContext(Dispatchers.IO) { usableMemory(trainee.freeMemory()) }
        Resource.MEMORY.require(manifest.memory ?: twice, options.maxMemory, found)
        member.requireDisk(parts.detached + parts.bundle, twice, options.maxDisk)
        for ((name, sha256) in bundle.lacking) {
            val blob = parts.detached.find { it.sha256 == sha256 }
                ?: throw BundleException("the host does not offer the $name that its bundle lists; tell its operator")
            val file = member.fetch(blob, source, name, mostBytes)
            withContext(Dispatchers.IO) { bundle.attach(name, file) }
        }
        member.folder.update { copy(reusable = parts.detached.mapTo(HashSet()) { it.sha256 }) }
        var loaded: TaskRunner? = null
        try {
            withContext(Dispatchers.IO) { pipeline.load(options.threads).also { loaded = it } }.apply { selfTest() }
                .also { runner = it }
        } finally {
            if (runner == null) loaded?.close()
        }
    }

    /** Returns the file of a version's weights. It stays in the cache until another version's is asked for. */
    suspend fun weights(blob: Blob, id: String): File {
        member.pin(this, blob)
        if (manifest.weights.any { it.byRow }) {
            member.patch(blob, member.job(id).held, bundle, source)
            member.updateJob(id) { copy(held = blob) }
        }
        return member.fetch(blob, source, "the weights", mostBytes)
    }

    override fun close() {
        runner?.close()
        runner = null
        bundle.close()
        member.pin(this)
    }

    companion object {
        /** Fetches the lean bundle, unless the whole is here, or throws the reason why the job cannot train here. */
        suspend fun open(
            member: Member,
            source: JobClient,
            welcome: EnrolmentResponse,
            options: DeviceOptions,
        ): LoadedJob {
            val parts = welcome.lean?.takeUnless { member.holds(welcome.bundle) } ?: BundleParts(welcome.bundle)
            val file = member.fetch(parts.bundle, source, "the bundle", Int.MAX_VALUE.toLong())
            val bundle = withContext(Dispatchers.IO) { Bundle.open(file, member.signers) }
            val state = member.folder.state
            val pipeline = Pipeline(bundle, options.components, state.policy, member.membership.floors)
            pipeline.objection(state.ledger)?.let { throw PrivacyException(it) }
            return LoadedJob(member, source, parts, pipeline)
        }
    }
}
