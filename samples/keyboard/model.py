"""A pretrained language model with low-rank adapters (LoRA; Hu et al., 2021) on its attention's queries and values."""

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def build(pretrained, rank):
    model = AutoModelForCausalLM.from_pretrained(pretrained, use_cache=False)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=["q_proj", "v_proj"])
    return get_peft_model(model, adapters)  # This freezes all but the adapters.
