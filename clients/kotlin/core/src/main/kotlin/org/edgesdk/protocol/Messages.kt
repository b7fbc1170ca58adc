@file:OptIn(ExperimentalSerializationApi::class)

// The bodies of a job's requests and answers. A device ignores a key that it does not know, except inside a task.

package org.edgesdk.protocol

import kotlinx.serialization.ExperimentalSerializationApi
import kotlinx.serialization.SerialName
import kotlinx.serialization.Serializable
import kotlinx.serialization.json.JsonIgnoreUnknownKeys
import org.edgesdk.Tensor
import org.edgesdk.secagg.Keys
import org.edgesdk.secagg.Request
import org.edgesdk.tensor.Safetensors
import org.edgesdk.util.StrictJson
import org.edgesdk.util.decodeJson
import org.edgesdk.util.isDigest

/** @property componentTypes the device's component types, followed by its features. */
@Serializable
internal data class Enrolment(val credential: Credential, val engines: List<String>, val componentTypes: List<String>)

/** A file that the host serves. Its hash is also its name in the cache. */
@Serializable
@JsonIgnoreUnknownKeys
internal data class Blob(val sha256: String, val size: Long) {
    init {
        require(sha256.isDigest() && size >= 0) { "a blob should have a SHA-256 and a size" }
    }
}

/** A lean bundle and its detached files. Only their sizes count, since the signed manifest gives their hashes. */
@Serializable
@JsonIgnoreUnknownKeys
internal data class BundleParts(val bundle: Blob, val detached: List<Blob> = emptyList())

/** @property device the id by which the operator knows the device. */
@Serializable
@JsonIgnoreUnknownKeys
internal data class EnrolmentResponse(val device: String, val bundle: Blob, val lean: BundleParts? = null)

/** The work that the host gives a device. */
@Serializable
internal data class Task(val ticket: String, val kind: Kind = Kind.TRAIN, val version: Long, val lr: Double) {
    init {
        // The ticket becomes a part of a path, where dots alone would name another route.
        require(ticket.length <= 1000 && ticket.any { it != '.' }) { "a task should have a ticket" }
        require(version >= 0 && lr >= 0) { "a task's version and lr should not be negative" }
    }

    @Serializable
    enum class Kind {
        @SerialName("train")
        TRAIN,

        @SerialName("evaluate")
        EVALUATE,
    }
}

/**
 * The answer to a check-in.
 *
 * @property stopped with [Status.FINISHED], `privacy_budget` or `failed` if that is what ended the job.
 * @property round the round that the host is collecting, of [rounds], counted from 1.
 */
@Serializable
@JsonIgnoreUnknownKeys
internal data class CheckInResponse(
    val status: Status,
    val task: Task? = null,
    val weights: Blob? = null,
    val retryAfter: RetryHint = RetryHint.NONE,
    val stopped: String? = null,
    val round: Long? = null,
    val rounds: Long? = null,
    val paused: Boolean = false,
) {
    init {
        require(status != Status.TASK || (task != null && weights != null)) { "a task should come with its weights" }
    }

    @Serializable
    enum class Status {
        @SerialName("task")
        TASK,

        @SerialName("wait")
        WAIT,

        @SerialName("retired")
        RETIRED,

        @SerialName("finished")
        FINISHED,
    }
}

/** Why a device stands by. With [TOO_FEW_EXAMPLES] or [NO_LABELS], it may still be asked to evaluate. */
internal enum class IdleReason { INELIGIBLE, TOO_FEW_EXAMPLES, NO_LABELS, TOO_LITTLE_MEMORY, TOO_LITTLE_DISK }

/** A device's answer to a task, without its tensors. */
@Serializable
internal data class Report(
    val ticket: String,
    val outcome: Outcome,
    val examples: Int? = null,
    val stats: Map<String, Double> = emptyMap(),
    val error: Cause? = null,
) {
    /** Returns the upload that carries this report and its [update]. */
    fun toUpload(update: Map<String, Tensor> = emptyMap()): Safetensors =
        Safetensors(update, mapOf(KEY to StrictJson.encodeToString(this)))

    @Serializable
    enum class Outcome {
        @SerialName("done")
        DONE,

        @SerialName("failed")
        FAILED,

        @SerialName("aborted")
        ABORTED,

        @SerialName("declined")
        DECLINED,
    }

    companion object {
        private const val KEY = "report"

        /** Returns the report in an [upload], or throws `MalformedException`. */
        fun of(upload: Safetensors): Report = decodeJson(upload.metadata[KEY].orEmpty())
    }
}

/** Why a task failed, as the host is told. An exception's text can quote the data, so it stays on the device. */
@Serializable
internal enum class Cause {
    @SerialName("diverged")
    DIVERGED,

    @SerialName("bad_data")
    BAD_DATA,

    @SerialName("too_few_examples")
    TOO_FEW_EXAMPLES,

    @SerialName("no_labels")
    NO_LABELS,

    @SerialName("no_gradient")
    NO_GRADIENT,

    @SerialName("component_failed")
    COMPONENT_FAILED,

    @SerialName("out_of_memory")
    OUT_OF_MEMORY,

    @SerialName("bad_output")
    BAD_OUTPUT,

    @SerialName("answer_lost")
    ANSWER_LOST,

    @SerialName("already_unmasked")
    ALREADY_UNMASKED,
}

/** The host has stored a report's outcome, so the device may forget the report. */
@Serializable
@JsonIgnoreUnknownKeys
internal data class Acknowledgement(
    val status: Status,
    val duplicate: Boolean = false,
    val retryAfter: RetryHint = RetryHint.NONE,
) {
    @Serializable
    enum class Status {
        /** The update is in the model, or will be. */
        @SerialName("accepted")
        ACCEPTED,

        /** The report had no update. */
        @SerialName("noted")
        NOTED,
    }
}

@Serializable
@JsonIgnoreUnknownKeys
internal data class Version(val version: Long, val weights: Blob)

@Serializable
@JsonIgnoreUnknownKeys
internal data class LeaveResponse(val status: String) {
    init {
        require(status == "left") { "status: should be left" }
    }
}

/** A stage of a secure sum. */
internal enum class SumStage { KEYS, SHARES, UPLOAD, UNMASK }

/** The body of the stage `keys`, from a device whose update is ready. */
@Serializable
internal data class SumEntry(val keys: Keys, val report: Report)

/** What a secure sum needs next. */
@Serializable
@JsonIgnoreUnknownKeys
internal data class SumResponse(
    val status: Status,
    val roster: Request.Roster? = null,
    val inbox: Request.Inbox? = null,
    val survivors: Request.Survivors? = null,
    val retryAfter: RetryHint = RetryHint.NONE,
) {
    /** What the host asks, with [Status.ANSWER]. */
    val request: Request? get() = roster ?: inbox ?: survivors

    @Serializable
    enum class Status {
        @SerialName("wait")
        WAIT,

        @SerialName("answer")
        ANSWER,

        /** No attempt has a place for these keys, so the device enters with new ones. */
        @SerialName("again")
        AGAIN,

        @SerialName("accepted")
        ACCEPTED,
    }
}

/** The body of each of the host's own answers that is not a success. Without a hint, it will not succeed later. */
@Serializable
@JsonIgnoreUnknownKeys
internal data class Refusal(val code: String, val fault: String, val message: String, val retryAfter: RetryHint? = null)
