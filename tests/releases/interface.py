"""What programs can be written against: commands and flags, recipes and keys, Python names."""

import inspect
import pkgutil
import re

import typer

from vitscale import api
from vitscale.cli import app
from vitscale.config.recipes import KEYS, load_recipe, recipe_names
from vitscale.training.objective import objective_plugin

# A recipe for each built-in objective, whose settings are recipe keys too.
OBJECTIVES = {
    "tiny_masked": [],
    "tiny_mae": [],
    "tiny_dino": [],
    "tiny_distill": ["objective.teacher=WEIGHTS"],
}
# The members of vitscale.api's classes that the manual shows. A call has the manual's arguments,
# and = marks one that it gives by keyword.
MEMBERS = {
    "AppliedStep": "statistics weights",
    "Batch": "images labels weights keep views positions step steps own",
    "Evaluation": "top1 top5 loss balanced_accuracy macro_f1 map auroc ece micro_f1 exact_match "
    "intervals by_class per_class confused count split resolution multi_label score_bins",
    "Inference": "device outputs(self,samples,output) summed(self,values)",
    "Loaded": "model preprocess classes at(self,resolution) at(self,resolution,interpolation=)",
    "Classifier": "features(self,pixels) patch_features(self,pixels) forward(self,pixels,output) "
    "forward(self,images,output=,keep=) forward(self,images,through=)",
    "Objective": "uses_class_weights uses_labels saved constant result group_size check(self) "
    "build_model(self,starting_model) extra_views(self) loss(self,model,batch) "
    "after_step(self,step) rate_factors(self,step,steps) schedule(self,step,steps) "
    "flops(self,model_flops) activation_bytes(self,model_bytes) state_bytes(self)",
    "Outcome": "loss metrics statistics",
    "Setup": "recipe architecture preprocessing class_weights",
    "ShardedDataset": "path classes samples rejected",
    "Supervised": "label_loss(self,logits,batch)",
    "TrainedRun": "path weights averaged_weights steps loss top1 best_metric best_value best_step "
    "best_top1 metrics",
}
CALLS = """
    Objective(setup) Supervised(setup) Outcome(loss=,metrics=,statistics=)
    View(resolution) View(resolution,augment) attach(model,module,recipe)
    setting(default,meaning,on_resume=) load(weights) load(weights,resolution=)
    shard(source,dataset,val_per_class=,short_side=,exist_ok=,quiet=) evaluate(weights,dataset)
    pretrain(recipe,settings,data=,run=,devices=,quiet=)
    finetune(recipe,settings,init=,data=,run=,devices=,quiet=)
    open_dataset(root) open_dataset(root,split,transform=,labels=)
    open_webdataset(root) open_webdataset(root,split,shuffle=,seed=)
"""
ELSEWHERE = [
    "vitscale.config.setting:Share",
    "vitscale.data.order:uniform(seed,purpose,positions,count)",
    "vitscale.losses:softmax_loss(logits,labels,weights,smoothing)",
]


def interface():
    commands = typer.main.get_command(app).commands
    settings = {
        f"objective.{name}": None
        for recipe, overrides in OBJECTIVES.items()
        for name in dict(objective_plugin(load_recipe(recipe, overrides)).settings)
    }
    return {
        "commands": {
            name: [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]
            for name, command in commands.items()
        },
        "recipes": recipe_names(),
        "keys": [*KEYS, *settings],
    }


def documented_interface(checkout):
    """The part of the interface that the manual in that checkout shows."""
    pages = [checkout / "README.md", *checkout.glob("docs/*.md"), *checkout.glob("examples/*.*")]
    manual = "\n".join(page.read_text() for page in pages)

    def shown(names):
        words = {name: re.escape(name.removeprefix("objective.")) for name in names}
        return [name for name in names if re.search(rf"(?<![\w-]){words[name]}(?![\w-])", manual)]

    whole = interface()
    members = [f"{owner}.{member}" for owner, text in MEMBERS.items() for member in text.split()]
    uses = [f"vitscale.api:{use}" for use in (*api.__all__, *CALLS.split(), *members)] + ELSEWHERE
    assert all(map(works, uses)), [use for use in uses if not works(use)]
    return {
        "commands": {
            name: shown([flag for flag in whole["commands"][name] if flag.startswith("-")])
            for name in shown(whole["commands"])
        },
        "recipes": shown(whole["recipes"]),
        "keys": shown(whole["keys"]),
        "uses": uses,
    }


def works(use):
    """Whether `module:name` exists, or `module:name(a,b=)` can be called in that way."""
    name, is_call, arguments = use.removesuffix(")").partition("(")
    try:
        target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):  # A dataclass has no attribute for a required field.
        owner, _, member = name.rpartition(".")
        if ":" not in owner or is_call or not works(owner):
            return False
        return member in getattr(pkgutil.resolve_name(owner), "__dataclass_fields__", ())
    if not is_call:
        return True
    words = arguments.split(",")
    keywords = {word[:-1]: None for word in words if word.endswith("=")}
    try:
        inspect.signature(target).bind(*[None] * (len(words) - len(keywords)), **keywords)
    except TypeError:
        return False
    return True
