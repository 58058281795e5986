"""The duck mazes of Tinker, Doya and Tani (2024, arXiv 2405.07473), for Gymnasium, in PyBullet.

Importing this file registers the ids: `gym.make("duck_maze_env:DuckMaze/BiasedT-v0", traps=True)`.
"""

import colorsys
import copy
import itertools
import json
import math
import numbers
import os
import unicodedata
import weakref
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import pybullet as pb
import pybullet_data

Cell = tuple[int, int]  # (row, column), which are PyBullet's x and y; its z points up
Vector = Sequence[float]
Observation = dict[str, np.ndarray]
Info = dict[str, Any]

MAX_LAYOUT_SIZE = 50  # cells a side
DUCK_RADIUS = 0.085  # metres; the duck collides as a sphere
MAX_SUBSTEP_LENGTH = 0.07  # metres; below DUCK_RADIUS, so the duck's centre never enters a wall
NEAR_PLANE, FAR_PLANE = 0.01, 10.0  # metres; the range of the duck's camera
MARKER_HEIGHT = 12.0  # metres; beyond FAR_PLANE, so only the top view shows the markers
PANEL_SIZE = 320  # pixels a side, for each half of a rendered frame

BIASED_T = """
    .#####
    ?#...#
    X..#O#
    ?S##..
    #?#...
"""


class DuckMazeEnv(gym.Env):
    """A duck searches for the correct exit of a maze of colored one-metre blocks.

    Observation
        "image"  (image_size, image_size, 4) in [0, 1]: red, green, blue and inverse depth,
                 which is 0 at the image's farthest pixel and nearly 1 at its nearest.
        "speed"  (1,): metres a step.
    Action
        (turn, speed) in [-1, 1]: from 90° left to 90° right, and from 0 to `max_speed`.
    Reward
        At a correct exit, one of `correct_rewards` at random; at a wrong exit, `wrong_reward`.
        A positive exit reward is multiplied by 0.99 for each step taken.
        -1 for each step with a wall collision.
    Termination
        At an exit, or with reward -1 after `max_steps` steps. Nothing is truncated.
    Info
        "position"    (row, column).
        "is_success"  On every step: whether the duck has reached a correct exit.
        "exit"        On every step: the exit's row-major index before mirroring, or -1 for none.
        "route"       On the last step: the layout and every position, as JSON.
    Arguments
        layout      Rows of text, or the path of a file of them: `#` wall, `?` trap, `.` floor,
                    `S` start (facing row 0), `O` correct exit, `X` wrong exit.
        traps       Each `?` block takes a random color at every step. Otherwise it is a wall.
        mirrored    Swaps left and right, colors included.
        max_speed   Up to 100 metres a step.
        max_steps   1 to 1,000,000.
        image_size  1 to 256 pixels.
        strict      False accepts a maze that cannot be won, or `traps` with none visible.

    An invalid argument, or a maze that provably cannot be won, raises ValueError.
    A copy or a pickle continues the episode in a simulator of its own.
    """

    metadata: dict[str, Any] = {"render_modes": ["human", "rgb_array"], "render_fps": 4}
    duck: int  # PyBullet body ids
    duck_marker: int | None
    trap_bodies: list[int]

    def __init__(
        self,
        layout: str | os.PathLike = BIASED_T,
        traps: bool = False,
        mirrored: bool = False,
        max_speed: float = 1.0,
        correct_rewards: Sequence[float] = (0.0, 10.0),
        wrong_reward: float = 1.0,
        render_mode: str | None = None,
        max_steps: int = 30,
        image_size: int = 8,
        strict: bool = True,
    ) -> None:
        check_choice("traps", traps, [False, True])
        check_choice("mirrored", mirrored, [False, True])
        check_choice("render_mode", render_mode, [None, *self.metadata["render_modes"]])
        self.traps = traps
        self.mirrored = mirrored
        self.render_mode = render_mode
        self.max_speed = parse_number("max_speed", max_speed, low=0, high=100)
        self.max_steps = parse_integer("max_steps", max_steps, low=1, high=1_000_000)
        self.image_size = parse_integer("image_size", image_size, low=1, high=256)
        self.wrong_reward = parse_number("wrong_reward", wrong_reward)
        rewards = np.array(correct_rewards, dtype=object).ravel()
        self.correct_rewards = [parse_number("correct_rewards", reward) for reward in rewards]
        if not self.correct_rewards:
            raise ValueError(f"correct_rewards must hold a number, not {correct_rewards!r}")

        self.rows = parse_layout(read_layout(layout))
        # In row-major order before mirroring, which sets the exit indices and the wall colors.
        self.cells: dict[Cell, str] = {}
        for row, line in enumerate(self.rows):
            for index, symbol in enumerate(line):
                column = len(line) - 1 - index if mirrored else index
                self.cells[row, column] = symbol
        (self.start,) = self._find_cells("S")
        self.exits = self._find_cells("OX")
        self.floor = set(self._find_cells("S."))
        self._check_layout(strict)

        self.action_space = gym.spaces.Box(-1.0, 1.0, shape=(2,))
        self.observation_space = gym.spaces.Dict(
            image=gym.spaces.Box(0.0, 1.0, shape=(self.image_size, self.image_size, 4)),
            speed=gym.spaces.Box(0.0, self.max_speed, shape=(1,)),
        )
        self.motions: list[tuple[float, float]] = []  # of this episode, for `__setstate__`
        self._build_simulator()

    def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[Observation, Info]:
        super().reset(seed=seed)
        self._reset_duck()
        return self._get_observation(speed=0.0), {"position": np.array(self.position)}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, Info]:
        turn_action, speed_action = np.clip(action, -1.0, 1.0).tolist()
        if math.isnan(turn_action + speed_action):
            raise ValueError(f"action must not contain NaN: {action}")
        speed, collided, exited = self._move_duck(
            turn_angle=turn_action * math.pi / 2,
            distance=(speed_action + 1) / 2 * self.max_speed,
        )
        step_count = len(self.motions)
        terminated = exited or step_count >= self.max_steps

        reward = -1.0 if collided else 0.0
        info: Info = {"position": np.array(self.position), "is_success": False, "exit": -1}
        if exited:
            exit_cell = min(self.exits, key=lambda cell: math.dist(cell, self.position))
            info["is_success"] = self.cells[exit_cell] == "O"
            info["exit"] = self.exits.index(exit_cell)
            exit_reward = self.wrong_reward
            if info["is_success"]:
                exit_reward = float(self.np_random.choice(self.correct_rewards))
            discount = 0.99**step_count if exit_reward > 0 else 1.0
            reward += discount * exit_reward
        elif terminated:
            reward -= 1.0
        if terminated:
            route = {"layout": self.rows, "mirrored": self.mirrored, "positions": self.route}
            info["route"] = json.dumps(route)
        return self._get_observation(speed), reward, terminated, False, info

    def render(self) -> Any:
        """Draw the top view on the left and the duck's RGB observation on the right."""
        if self.render_mode is None:
            return None
        inner_size = PANEL_SIZE - 8
        indices = np.arange(inner_size) * self.image_size // inner_size
        enlarged = self.rgb_image[indices][:, indices]
        bordered = np.pad(enlarged, [(4, 4), (4, 4), (0, 0)])
        frame = np.hstack([self._render_top_view(), bordered])
        if self.render_mode == "rgb_array":
            return frame

        import matplotlib.pyplot as plt

        figure = plt.figure(f"Duck maze {self.client['physicsClientId']}", clear=True)
        figure.add_subplot(xticks=[], yticks=[]).imshow(frame)
        plt.pause(1 / self.metadata["render_fps"])
        return None

    def close(self) -> None:
        self._disconnect()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give a copy its own simulator, and replay the episode to restore the contacts too."""
        self.__dict__.update(copy.deepcopy(state))
        self._build_simulator()
        self._reset_duck()
        for turn_angle, distance in state["motions"]:
            self._move_duck(turn_angle, distance)

    def _reset_duck(self) -> None:
        row, column = self.start
        self.position = (float(row), float(column))
        self.heading = 0.0  # radians, clockwise from the direction of row 0
        self.route = [self.position]
        self.motions = []
        self._set_pose(self.duck, position=(row, column, 0.5))

    def _move_duck(self, turn_angle: float, distance: float) -> tuple[float, bool, bool]:
        """Move along an arc, sliding on walls. Return (final speed, collided, exited)."""
        substep_count = max(1, math.ceil(distance / MAX_SUBSTEP_LENGTH))
        substep_length = distance / substep_count
        initial_heading = self.heading
        collided = False
        for substep in range(1, substep_count + 1):
            self.heading = initial_heading + turn_angle * substep / substep_count
            chord_heading = self.heading - turn_angle / substep_count / 2
            target_x = -substep_length * math.cos(chord_heading)
            target_y = substep_length * math.sin(chord_heading)
            pb.resetBaseVelocity(self.duck, (target_x, target_y, 0.0), **self.client)
            pb.stepSimulation(**self.client)
            (row, column, _), _ = pb.getBasePositionAndOrientation(self.duck, **self.client)
            velocity, _ = pb.getBaseVelocity(self.duck, **self.client)
            self.position = (row, column)
            # Only lost speed counts as a collision; depenetration after an earlier one does not.
            dot_product = velocity[0] * target_x + velocity[1] * target_y
            collided |= dot_product < substep_length**2 * (1 - 1e-6)
            exited = (round(row), round(column)) not in self.floor
            if exited:
                break
        self.motions.append((turn_angle, distance))
        self.route.append(self.position)
        speed = math.hypot(*velocity) * substep_count
        return min(speed, distance), collided, exited

    def _get_observation(self, speed: float) -> Observation:
        """Recolor the traps, then render the RGB-D image from the duck's pose."""
        for body in self.trap_bodies:
            color = (self.np_random.random(3) < 0.5).tolist()
            pb.changeVisualShape(body, -1, rgbaColor=(*color, 1), **self.client)

        # PyBullet samples each pixel at its corner. A half-pixel shift centres the 90° field.
        size = self.image_size
        low = NEAR_PLANE * (1 / size - 1)
        high = NEAR_PLANE * (1 / size + 1)
        projection_matrix = pb.computeProjectionMatrix(low, high, low, high, NEAR_PLANE, FAR_PLANE)
        row, column = self.position
        forward_x = -math.cos(self.heading)
        forward_y = math.sin(self.heading)
        target = (row + forward_x, column + forward_y, 0.4)
        # PyBullet drops a block, or returns NaN depths, if a vertex lies exactly in the camera's
        # plane. A small backward offset avoids that at round poses, and grows on each retry.
        offset = 1.37e-4
        for _ in range(100):
            eye = (row - offset * forward_x, column - offset * forward_y, 0.4)
            view_matrix = pb.computeViewMatrix(eye, target, cameraUpVector=(0, 0, 1))
            rgba, depth = self._render_camera(size, view_matrix, projection_matrix)
            if math.isfinite(depth.max()):
                break
            offset += 1e-4
        else:
            raise RuntimeError(f"PyBullet returned NaN depths at position {self.position}")

        self.rgb_image = rgba[..., :3]
        image = rgba / np.float32(255)
        inverse_depth = (depth.max() - depth) / NEAR_PLANE  # the buffer is linear in 1 / distance
        # The 0.01 avoids amplifying rounding errors when the depth is constant.
        image[..., 3] = inverse_depth / (inverse_depth.max() + 0.01)
        if self.render_mode == "human":
            self.render()
        return {"image": image, "speed": np.array([speed], np.float32)}

    def _render_top_view(self) -> np.ndarray:
        """Return the maze from above, with correct exits in green and wrong exits in gray."""
        height, width = len(self.rows), len(self.rows[0])
        extent = max(height, width)
        if self.duck_marker is None:  # created once, since PyBullet never frees a shape
            self.duck_marker = self._add_markers(duck_scale=max(0.25, extent / 80))
        self._set_pose(
            self.duck_marker,
            position=(*self.position, MARKER_HEIGHT),
            euler_angles=(math.pi / 2, 0, -self.heading),
        )
        center = ((height - 1) / 2, (width - 1) / 2)
        altitude = 2000  # metres; the projection is nearly orthographic
        view_matrix = pb.computeViewMatrix((*center, altitude), (*center, 0), (-1, 0, 0))
        projection_matrix = pb.computeProjectionMatrixFOV(
            fov=math.degrees(extent / altitude),
            aspect=1,
            nearVal=altitude - 20,
            farVal=altitude + 20,
        )
        pb.changeVisualShape(self.duck_marker, -1, rgbaColor=(1, 1, 1, 1), **self.client)
        rgba, _ = self._render_camera(PANEL_SIZE, view_matrix, projection_matrix)
        # An opaque mesh slows down every observation, even when it is out of range.
        pb.changeVisualShape(self.duck_marker, -1, rgbaColor=(1, 1, 1, 0), **self.client)
        return rgba[..., :3]

    def _render_camera(
        self, size: int, view_matrix: Vector, projection_matrix: Vector
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the RGBA image and the depth buffer."""
        _, _, rgba, depth, _ = pb.getCameraImage(
            width=size,
            height=size,
            viewMatrix=view_matrix,
            projectionMatrix=projection_matrix,
            lightDirection=(1, 0, 1),  # symmetric under mirroring
            **self.client,
        )
        # A PyBullet built without NumPy returns flat tuples.
        rgba = np.asarray(rgba, np.uint8).reshape(size, size, 4)
        depth = np.asarray(depth, np.float32).reshape(size, size)
        return rgba, depth

    def _build_simulator(self) -> None:
        # Every call names the client, so that several mazes can share a process.
        self.client = {"physicsClientId": pb.connect(pb.DIRECT)}
        self._disconnect = weakref.finalize(self, pb.disconnect, **self.client)
        pb.setPhysicsEngineParameter(
            fixedTimeStep=1,  # velocities are in metres a substep
            numSolverIterations=5,
            deterministicOverlappingPairs=1,  # keeps episodes independent of each other
            **self.client,
        )
        self.duck_marker = None
        self.trap_bodies = []
        cube = {"shapeType": pb.GEOM_BOX, "halfExtents": (0.5, 0.5, 0.5), **self.client}
        for index, cell in enumerate(self._find_cells("#?")):
            body = self._add_body(
                visual_shape=pb.createVisualShape(rgbaColor=get_wall_color(index), **cube),
                collision_shape=pb.createCollisionShape(**cube),
                position=(*cell, 0.5),
            )
            if self.traps and self.cells[cell] == "?":
                self.trap_bodies.append(body)
        self.duck = self._add_body(
            # Rendering from inside a body is slow, so its visual shape is out of camera range.
            visual_shape=pb.createVisualShape(visualFramePosition=(0, 0, -1000), **cube),
            collision_shape=pb.createCollisionShape(pb.GEOM_SPHERE, DUCK_RADIUS, **self.client),
            mass=1,
        )
        pb.changeDynamics(self.duck, -1, lateralFriction=0, linearDamping=0, **self.client)

    def _add_markers(self, duck_scale: float) -> int:
        """Add a disk above each exit, and the duck's mesh. Return the mesh's body."""
        for cell in self.exits:
            color = (0.5, 1, 0.5, 1) if self.cells[cell] == "O" else (0.8, 0.8, 0.8, 1)
            disk = pb.createVisualShape(
                pb.GEOM_CYLINDER, radius=0.35, length=0.01, rgbaColor=color, **self.client
            )
            self._add_body(disk, position=(*cell, MARKER_HEIGHT))
        mesh_path = os.path.join(pybullet_data.getDataPath(), "duck.obj")
        mesh = pb.createVisualShape(
            pb.GEOM_MESH, fileName=mesh_path, meshScale=[duck_scale] * 3, **self.client
        )
        return self._add_body(mesh)

    def _add_body(
        self,
        visual_shape: int,
        collision_shape: int = -1,
        position: Vector = (0, 0, 0),
        mass: float = 0,
    ) -> int:
        return pb.createMultiBody(
            baseMass=mass,
            baseCollisionShapeIndex=collision_shape,
            baseVisualShapeIndex=visual_shape,
            basePosition=position,
            useMaximalCoordinates=True,
            **self.client,
        )

    def _set_pose(self, body: int, position: Vector, euler_angles: Vector = (0, 0, 0)) -> None:
        orientation = pb.getQuaternionFromEuler(euler_angles)
        pb.resetBasePositionAndOrientation(body, position, orientation, **self.client)

    def _check_layout(self, strict: bool) -> None:
        """Require an enclosed maze and, if `strict`, a reachable correct exit and visible traps."""
        move_counts = count_moves(self.cells, self.start, passable="S.")
        for row, column in move_counts:
            if (row, column) not in self.cells:
                raise ValueError(f"layout has a path off the grid at (row, column) {row, column}")
        if not strict:
            return

        lower_bounds = []  # of the path length to each correct exit
        for cell in move_counts.keys() & self._find_cells("O"):
            offset = abs(np.subtract(cell, self.start))
            straight_line = math.hypot(*np.maximum(offset - 0.5, 0))
            # The first move takes at least 0.5 m of any path, and each later move 1 m.
            lower_bounds.append(max(straight_line, move_counts[cell] - 0.5))
        if not lower_bounds:
            raise ValueError("layout has no correct exit (O) that is reachable from the start (S)")
        if min(lower_bounds) > self.max_steps * self.max_speed + 1e-6:
            raise ValueError(
                f"layout's correct exit is at least {min(lower_bounds):.1f} m from the start: "
                f"too far for max_steps={self.max_steps} at max_speed={self.max_speed}"
            )

        exposed_cells = count_moves(self.cells, self.start, passable="S.OX")
        if self.traps and exposed_cells.keys().isdisjoint(self._find_cells("?")):
            raise ValueError("traps=True, but layout has no trap (?) that the duck can see")

    def _find_cells(self, symbols: str) -> list[Cell]:
        return [cell for cell, symbol in self.cells.items() if symbol in symbols]


def get_wall_color(index: int) -> Vector:
    """Return RGBA. Hues are a golden angle apart, in three shades, so adjacent blocks differ."""
    hue = index * 0.382 % 1
    saturation, value = [(1.0, 1.0), (1.0, 0.6), (0.55, 1.0)][index % 3]
    return (*colorsys.hsv_to_rgb(hue, saturation, value), 1.0)


def read_layout(layout: str | os.PathLike) -> str:
    """Return the layout's text. No valid layout has a single line, so a single line is a path."""
    if not isinstance(layout, str | os.PathLike):
        raise ValueError(f"layout must be text or a path, not {layout!r:.200}")
    if isinstance(layout, str) and len(layout.strip().splitlines()) > 1:
        return layout
    try:
        with open(os.path.expanduser(layout), "rb") as file:
            data = file.read(1_000_000)  # far above any valid layout
        return data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32
    except (OSError, ValueError) as error:
        raise ValueError(
            f"layout={layout!r:.200} is neither several rows with one start (S) "
            f"nor a readable text file ({type(error).__name__})"
        ) from error


def parse_layout(layout: str) -> list[str]:
    """Return the rows in upper case, without indentation, byte-order marks or zero-width spaces."""
    text = "".join(char for char in layout if unicodedata.category(char) != "Cf")
    rows = [line.strip() for line in text.upper().strip().splitlines()]
    width = max(map(len, rows), default=0)
    if max(len(rows), width) > MAX_LAYOUT_SIZE:
        raise ValueError(
            f"layout is too large: {len(rows)} by {width} cells; the limit is {MAX_LAYOUT_SIZE}"
        )
    for number, row in enumerate(rows, start=1):
        unknown = row.lstrip("#?.SOX")
        if unknown:
            raise ValueError(
                f"layout has the unknown symbol {unknown[0]!r} in row {number}; use # ? . S O X"
            )
        if len(row) != width:
            raise ValueError(f"layout row {number} has {len(row)} cells; the longest has {width}")
    start_count = "".join(rows).count("S")
    if start_count != 1:
        raise ValueError(f"layout needs exactly one start (S), but has {start_count}")
    return rows


def count_moves(cells: dict[Cell, str], start: Cell, passable: str) -> dict[Cell, int]:
    """Breadth-first search with diagonal moves. The result includes the cells that end a path."""
    move_counts = {start: 0}
    queue = [start]
    for row, column in queue:
        for row_offset, column_offset in itertools.product([0, -1, 1], repeat=2):
            cell = (row + row_offset, column + column_offset)
            # A diagonal move has to pass through one of these two cells.
            via_cells = [(row + row_offset, column), (row, column + column_offset)]
            is_open = any(cells.get(via, "#") in passable for via in via_cells)
            if is_open and cell not in move_counts:
                move_counts[cell] = move_counts[row, column] + 1
                if cells.get(cell, "#") in passable:
                    queue.append(cell)
    return move_counts


def parse_number(name: str, value: Any, low: float = -1e38, high: float = 1e38) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        raise ValueError(f"{name} must be a number from {low} to {high}, not {value!r}")
    return float(value)


def parse_integer(name: str, value: Any, low: int, high: int) -> int:
    if not parse_number(name, value, low, high).is_integer():
        raise ValueError(f"{name} must be an integer, not {value!r}")
    return int(value)


def check_choice(name: str, value: Any, choices: list) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")


T = """
    ??###
    X...O
    ??S##
    .###.
"""
DOUBLE_T = """
    #O#.#X#
    #.###.#
    #.....#
    ?.?S#.#
    ?X?##X#
"""
TRIPLE_T = """
    #X#X#O#X#
    #...#...#
    ##.###.##
    .#.....#.
    #?.?S#.##
    ?...#...#
    ?X?X#X#X#
"""
# Not in the paper. Staying in the room is free, so a survival bonus is no incentive to leave it.
ROOM = """
    ....####.
    ...#....#
    .###.##.#
    ?....##.#
    ?.S.#.#O#
    ?...#....
    .???.....
"""

# Deviation: the paper gives the expanding mazes 2 m a step; the authors' code moves 0.83 m.
EXPANDING_KWARGS = {"max_speed": 0.83, "correct_rewards": (10.0,), "wrong_reward": -0.5}
ENV_KWARGS: dict[str, dict[str, Any]] = {
    "DuckMaze/BiasedT-v0": {"layout": BIASED_T},
    "DuckMaze/T-v0": {"layout": T, **EXPANDING_KWARGS},
    "DuckMaze/DoubleT-v0": {"layout": DOUBLE_T, **EXPANDING_KWARGS},
    "DuckMaze/TripleT-v0": {"layout": TRIPLE_T, **EXPANDING_KWARGS},
    "DuckMaze/Room-v0": {"layout": ROOM, **EXPANDING_KWARGS},
}
for env_id, kwargs in ENV_KWARGS.items():
    gym.register(env_id, entry_point="duck_maze_env:DuckMazeEnv", kwargs=kwargs)
