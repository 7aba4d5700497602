_target_: torch.nn.Linear
in_features: 4
out_features: ${oc.decode:${oc.env:WIDTH,2}}
