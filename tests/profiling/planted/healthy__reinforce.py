import torch
from parts import WIDTH, mlp


class Walk:
    def __init__(self):
        self.position = torch.zeros(WIDTH)

    def step(self, action):
        self.position = self.position.roll(1) + action / 100
        return -abs(action - 3)


def act(observation):
    choices = torch.distributions.Categorical(logits=policy(observation[None]))
    action = choices.sample()
    log_probabilities.append(choices.log_prob(action))
    return action.item()


policy = mlp()
optimizer = torch.optim.SGD(policy.parameters(), lr=1e-6)
while True:
    walk = Walk()
    log_probabilities = []
    reward = 0
    for _ in range(20):
        reward += walk.step(act(walk.position))
    optimizer.zero_grad()
    (-reward * torch.cat(log_probabilities).sum()).backward()
    optimizer.step()
