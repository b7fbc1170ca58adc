package org.edgesdk

/** A failure that an app can meet. Its message names the cause and a fix, and never holds a secret. */
public sealed class EdgeException(message: String, cause: Throwable? = null) : Exception(message, cause)

/** A setting that cannot be used, such as a join link that is not whole, or a component that a job lacks. */
public class ConfigException(message: String, cause: Throwable? = null) : EdgeException(message, cause)

/** Examples or tensors that cannot be read, or that do not fit the model. */
public class DataException(message: String, cause: Throwable? = null) : EdgeException(message, cause)

/** A bundle or a model that is damaged, altered, or beyond this release. */
public class BundleException(message: String, cause: Throwable? = null) : EdgeException(message, cause)

/** A job whose privacy the device cannot give, or that its owner's policy forbids. */
public class PrivacyException(message: String, cause: Throwable? = null) : EdgeException(message, cause)

/** A file of the device's that is damaged, in use elsewhere, or cannot be written. */
public class StorageException(message: String, cause: Throwable? = null) : EdgeException(message, cause)

/** A job that needs more of a [resource] than the device has, in bytes. Its weights have not been downloaded. */
public class ResourceException(
    message: String,
    public val resource: Resource,
    public val needed: Long,
    public val available: Long,
) : EdgeException(message)

/** What a device can be short of. */
public enum class Resource { MEMORY, DISK }

/**
 * A host that cannot be trusted, understood or got through to.
 *
 * @property isTemporary whether it may pass by itself. If not, asking again will not help until somebody acts.
 */
public class HostException(message: String, cause: Throwable? = null, public val isTemporary: Boolean = false) :
    EdgeException(message, cause)

/**
 * The host has refused a request for good.
 *
 * @property code the protocol's name for the refusal, such as `revoked`.
 */
public class RefusedException(message: String, public val code: String) : EdgeException(message)
