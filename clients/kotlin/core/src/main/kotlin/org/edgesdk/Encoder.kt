package org.edgesdk

import org.edgesdk.bundle.Encoding
import org.edgesdk.data.Fields
import org.edgesdk.data.encode
import org.edgesdk.util.MalformedException
import org.edgesdk.util.decodeJson

/**
 * A job's `data.columns`, which makes an exported model's inputs of a raw record, to the bits that it was trained on.
 *
 * @param json the text of the `.encoding.json` file that `export` writes, or of the `encoding` in an ONNX model's metadata.
 */
public class Encoder(json: String) {
    private val encodings: Map<String, Encoding> = try {
        decodeJson(json)
    } catch (error: MalformedException) {
        throw BundleException("that is not a model's encoding (${error.message}); export the model again")
    }

    /** Returns each input by name, as a batch of one row. A missing value is empty text. */
    public fun encode(example: Example): Map<String, Tensor> =
        Fields.of("the example", example).let { fields -> encodings.mapValues { fields.encode(it.value) } }
}
