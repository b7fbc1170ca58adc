package org.edgesdk.engine

import org.edgesdk.Tensor
import org.edgesdk.bundle.Bundle
import org.edgesdk.bundle.checking
import org.edgesdk.tensor.Safetensors
import org.edgesdk.util.Mapping

/** A bundle's frozen tensors. Each is mapped from the disk when it is asked for, and stays until the next [release]. */
internal class FrozenTensors(private val bundle: Bundle) {
    private val content = bundle.contentOf(Bundle.FROZEN)
    private val mapped = HashMap<String, Pair<Mapping, Tensor>>()

    val places: Map<String, Safetensors.Place> = bundle.frozenPlaces()

    operator fun get(name: String): Tensor = mapped.getOrPut(name) {
        val place = places.getValue(name)
        val mapping = checking(bundle.file) { content.map(place.start, place.length) }
        mapping to Tensor(place.dtype, place.shape, mapping.bytes)
    }.second

    /** Takes their pages out of the process's memory, where the platform can. Ask again for any still needed. */
    fun release() {
        mapped.values.removeAll { (mapping, _) -> mapping.release() }
    }
}
