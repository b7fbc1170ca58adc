package org.edgesdk.tensor

import org.edgesdk.DType
import org.edgesdk.Tensor
import org.edgesdk.util.MalformedException

/** A tensor's type and shape. */
internal typealias Layout = Pair<DType, List<Int>>

/** Throws a [MalformedException] unless these are exactly the tensors of the [expected] types and shapes. */
internal fun Map<String, Tensor>.demandExactly(expected: Map<String, Layout>) =
    demandLayouts(mapValues { (_, tensor) -> tensor.dtype to tensor.shape }, expected)

internal fun demandLayouts(given: Map<String, Layout>, expected: Map<String, Layout>) {
    val stray = given.keys.find { it !in expected }
    if (stray != null) throw MalformedException("it has '${stray.take(80)}', which the job does not")
    for ((name, layout) in expected) {
        val found = given[name] ?: throw MalformedException("it lacks '$name'")
        if (found != layout) throw MalformedException("it has '$name' as ${found.inWords}, not ${layout.inWords}")
    }
}

private val Layout.inWords get() = "${first.label} $second"
